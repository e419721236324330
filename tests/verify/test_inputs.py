import numpy as np
import pytest

from tensorferry import TensorferryError
from tensorferry.records import RecordWriter
from tensorferry.verify.inputs import choose_data


def port(name, dtype, shape):
    return {"name": name, "dtype": dtype, "shape": shape}


IMAGE, IDS = port("image:0", "float32", [None, None, 3]), port("ids", "int64", [None, 2])
TEXT = port("text", "string", [None])


def first_run(ports, *files, shapes=(), seed=0):
    return choose_data(ports, [str(file) for file in files], shapes, seed, {}).runs[0]


def test_inputs_are_made_from_the_signature_and_the_seed():
    ports = [IMAGE, port("ids", "int32", [50]), port("flag", "bool", []), TEXT, port("half", "bfloat16", [])]
    run = first_run(ports)
    assert [(array.dtype.name, array.shape) for array in run.values()] == [
        ("float32", (2, 32, 3)),
        ("int32", (50,)),
        ("bool", ()),
        ("object", (2,)),
        ("bfloat16", ()),
    ]
    assert set(run["ids"]) == {0, 1}
    assert np.array_equal(run["image:0"], first_run(ports)["image:0"])
    assert not np.array_equal(run["image:0"], first_run(ports, seed=1)["image:0"])


@pytest.mark.parametrize("shape", ["image=1,5,3", "image:0=1x5x3", "1,5,3", "image=[1, 5, 3]"])
def test_a_shape_sets_the_free_sizes(shape):
    assert first_run([IMAGE], shapes=[shape])["image:0"].shape == (1, 5, 3)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("image=1,5,4", r"does not fit input 'image:0', \[\?, \?, 3\]"),
        ("image=1,-5,3", "is not a shape"),
        ("picture=1,5,3", "must name one of the inputs: image:0, ids"),
        ("1,2", "must name one of the inputs"),
        ("image=999999,999999,3", "TENSORFERRY_MAX_TENSOR_BYTES"),
    ],
)
def test_a_bad_shape_is_refused(shape, message):
    with pytest.raises(TensorferryError, match=message):
        first_run([IMAGE, IDS], shapes=[shape])


def test_usual_sizes_fill_in_free_ones_but_bind_no_shape():
    usual = {"image:0": (None, 7, 9)}
    assert choose_data([IMAGE], [], [], 0, usual).runs[0]["image:0"].shape == (2, 7, 3)
    assert choose_data([IMAGE], [], ["1,5,3"], 0, usual).runs[0]["image:0"].shape == (1, 5, 3)


def test_an_array_that_claims_terabytes_is_refused(tmp_path):
    with (tmp_path / "a.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<i8", "fortran_order": False, "shape": (2**50, 2)})
    with pytest.raises(TensorferryError, match="damaged or too large"):
        first_run([IDS], tmp_path / "a.npy")


def test_an_unknown_rank_needs_a_shape():
    with pytest.raises(TensorferryError, match="does not declare the rank"):
        first_run([port("x", "float32", None)])
    assert first_run([port("x", "float32", None)], shapes=["x="])["x"].shape == ()


def test_npz_arrays_are_found_by_name_and_cast(tmp_path):
    image = np.asfortranarray(np.arange(12, dtype=">f8").reshape(2, 2, 3))
    np.savez_compressed(tmp_path / "a.npz", image=image, ids=[[1.0, 2.0]], text=["é"], labels=[3])
    run = first_run([IMAGE, IDS, TEXT], tmp_path / "a.npz")
    assert run["image:0"].dtype == np.float32 and np.array_equal(run["image:0"], image)
    assert run["ids"].dtype == np.int64 and run["text"].tolist() == ["é".encode()]


def test_a_single_input_needs_no_name(tmp_path):
    np.savez(tmp_path / "a.npz", [[1, 2]])
    np.save(tmp_path / "b.npy", [[1, 2]])
    assert [first_run([IDS], tmp_path / name)["ids"].tolist() for name in ("a.npz", "b.npy")] == [[[1, 2]]] * 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"other": [[1, 2]]}, "has no array for input 'ids'. It holds 'other'"),
        ({"ids": [1, 2]}, r"has shape \[2\], but must have \[\?, 2\]"),
        ({"ids": [[1.5, 2]]}, "do not fit int64"),
        ({"ids": [["1", "2"]]}, "holds strings, but the model takes int64"),
        ({"ids": np.array([[1, None]])}, "pickled objects"),
    ],
)
def test_a_bad_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(TensorferryError, match=message):
        first_run([IDS], tmp_path / "a.npz")


@pytest.mark.parametrize(("name", "content"), [("a.npz", b"PK\x03\x04"), ("a.npz", b""), ("a.csv", b"1,2\n" * 9)])
def test_other_files_are_refused_by_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    for file in (tmp_path / name, tmp_path / f"missing-{name}"):
        with pytest.raises(TensorferryError, match=file.name):
            first_run([IDS], file)


@pytest.fixture(params=["a.tfrecord", "a.tfrecord.gz"])
def records(tmp_path, request):
    with RecordWriter(tmp_path / request.param) as writer:
        for i in range(20):
            writer.write_example({"image": np.full(6, i, np.float32), "ids": [i, -i], "uneven": [0] * (1 + i % 2)})
    return tmp_path / request.param


def test_records_make_one_batch(records):
    run = first_run([IMAGE, IDS], records)
    assert run["image:0"].shape == (8, 2, 3) and run["ids"].tolist() == [[i, -i] for i in range(8)]
    assert first_run([IDS], records, shapes=["12,2"])["ids"].shape == (12, 2)
    assert [len(array) for array in first_run([IMAGE, IDS], records, shapes=["ids=3,2"]).values()] == [3, 3]


def test_a_model_that_parses_examples_gets_whole_records(records):
    serialized = first_run([TEXT], records)["text"]
    assert serialized.shape == (8,) and b"uneven" in serialized[0]


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (port("uneven", "int64", [None, None]), "have 1 or 2 values"),
        (port("image", "float32", [None, None, None]), "--shape image="),
        (port("label", "int64", [None]), "record 0 has no feature for input 'label'"),
    ],
)
def test_records_that_make_no_batch_are_refused(records, wanted, message):
    with pytest.raises(TensorferryError, match=message):
        first_run([wanted], records)
