import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tensorferry import TensorferryError
from tensorferry.formats.onnx_tensors import read_tensor

DATA = np.arange(6, dtype=np.float32).reshape(2, 3)


def external(dims=(2, 3), data_type=TensorProto.FLOAT, **entries):
    tensor = TensorProto(name="w", dims=dims, data_type=data_type, data_location=TensorProto.EXTERNAL)
    for key, value in ({"location": "data.bin"} | entries).items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model/inner").mkdir(parents=True)
    for name in ("outside.bin", "model/data.bin", "model/inner/data.bin"):
        (tmp_path / name).write_bytes(DATA.tobytes() + b"\x8f\x01")
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "outside.bin")
    (tmp_path / "model/up").symlink_to(tmp_path)
    (tmp_path / "model/loop").symlink_to("loop")
    return tmp_path / "model/model.onnx"


def test_external_data(model):
    np.testing.assert_array_equal(read_tensor(external(location="inner/data.bin"), model), DATA)
    assert read_tensor(external([2], offset=8, length=8), model).tolist() == [2, 3]
    packed = read_tensor(external([3], TensorProto.INT4, offset=24), model)
    assert (packed.dtype, packed.tolist()) == (ml_dtypes.int4, [-1, -8, 1])


def test_a_model_and_its_data_may_be_links_into_one_store(model, tmp_path):
    model.touch()
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "data.bin"):
        (tmp_path / "snapshot" / name).symlink_to(model.with_name(name))
    np.testing.assert_array_equal(read_tensor(external(), tmp_path / "snapshot/model.onnx"), DATA)


@pytest.mark.parametrize("location", ["../outside.bin", "inner/../../outside.bin", "link.bin", "up/outside.bin", None])
def test_data_may_not_leave_the_folder(model, tmp_path, location):
    with pytest.raises(TensorferryError, match=r"tensor 'w' .* leads out of the model's folder"):
        read_tensor(external(location=location or tmp_path / "outside.bin"), model)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (external(location="gone.bin"), "has no such file"),
        (external(location="inner"), "has no such file"),
        (external(location="loop"), "'loop'"),
        (external(location="a\0b"), "tensor 'w'"),
        (external(offset=4), "ends at byte 28 of .*data.bin, which has 26"),
        (external(offset=-4), "at offset -4"),
        (external(offset="far"), "damaged"),
        (external(length=20), "takes 24 bytes"),
        (external([10**7, 10**7]), "ends at byte 400,000,000,000,000"),
        (TensorProto(dims=[10**7, 10**7], data_type=TensorProto.FLOAT, float_data=[1]), "damaged"),
        (TensorProto(dims=[10**7, 10**7], data_type=TensorProto.INT4, raw_data=b"1"), "damaged"),
        (TensorProto(dims=[-1], data_type=TensorProto.FLOAT, float_data=[1]), "a size is negative"),
    ],
)
def test_damaged_tensors(model, tensor, message):
    with pytest.raises(TensorferryError, match=message):
        read_tensor(tensor, model)


def test_sparse_tensors(model):
    def sparse(indices, dims):
        parts = (numpy_helper.from_array(np.array(part)) for part in ([5, 7], indices))
        return read_tensor(helper.make_sparse_tensor(*parts, dims), model)

    assert sparse([1, 2], [2, 2]).tolist() == sparse([[0, 1], [1, 0]], [2, 2]).tolist() == [[0, 5], [7, 0]]
    with pytest.raises(TensorferryError, match="damaged"):
        sparse([1, -1], [2, 2])
    with pytest.raises(TensorferryError, match="TENSORFERRY_MAX_TENSOR_BYTES"):
        sparse([1, 2], [10**7, 10**7])
