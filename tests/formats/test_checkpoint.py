import shutil
import tracemalloc
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
import tensorflow as tf

from tensorferry.errors import FormatError, UnsupportedError
from tensorferry.formats.checkpoint import read_checkpoint
from tensorferry.formats.dtypes import numpy_dtype
from tensorferry.formats.schemas import message_class
from tensorferry.formats.sorted_table import _decompress_snappy
from tensorferry.formats.wire import mask_crc, read_varints

DATA = ".data-00000-of-00001"


def save(prefix, **tensors):
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=[*tensors.values()],
    )
    return prefix


def save_slices(prefix, array, regions, name="w"):
    """Write each (row, rows, column, columns) to a shard of its own. None for `columns` means all."""
    parts = [f"{prefix}_part{index}" for index in range(len(regions))]
    for part, (row, rows, column, columns) in zip(parts, regions, strict=True):
        spec = f"{array.shape[0]} {array.shape[1]} {row},{rows}:" + (f"{column},{columns}" if columns else "-")
        piece = array[row : row + rows, column : column + (columns or array.shape[1])]
        tf.raw_ops.SaveV2(prefix=part, tensor_names=[name], shape_and_slices=[spec], tensors=[piece])
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=str(prefix), delete_old_dirs=False)
    return prefix


def edit_index(prefix, old, new):
    """Replace bytes in the only data block of an index, and mend its checksum."""
    index = Path(f"{prefix}.index")
    data = index.read_bytes()
    assert data.count(old) == 1
    assert len(old) == len(new)
    data = data.replace(old, new)
    end = read_varints(data[-48:], 1)[0][0] - 4
    index.write_bytes(data[:end] + mask_crc(google_crc32c.value(data[:end])).to_bytes(4, "little") + data[end + 4 :])


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_every_dtype(tmp_path, shape):
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"
    values = np.asarray(np.random.default_rng(0).uniform(0, 7, shape))
    arrays = {name: values.astype(numpy_dtype(name)) for name in [*names.split(), "complex128", "float8_e5m2", "int4"]}
    checkpoint = read_checkpoint(save(tmp_path / "c", **arrays))
    assert list(checkpoint) == sorted(arrays)
    for name, expected in arrays.items():
        array = checkpoint[name]
        assert checkpoint.info(name) == (name, shape)
        assert (array.dtype, array.shape, array.tobytes()) == (expected.dtype, shape, expected.tobytes())
        assert array.flags.writeable
        assert array.flags.owndata


def test_strings(tmp_path):
    words = [[b"", b"a\0"], ["é".encode(), b"x" * 70_000]]
    checkpoint = read_checkpoint(save(tmp_path / "c", words=words, one=b"z", none=tf.zeros([0], tf.string)))
    assert {name: array.tolist() for name, array in checkpoint.items()} == {"words": words, "one": b"z", "none": []}


def test_is_a_lazy_mapping(tmp_path):
    checkpoint = read_checkpoint(save(tmp_path / "c", w=[1.0]))
    (tmp_path / f"c{DATA}").unlink()
    assert "w" in checkpoint
    assert len(checkpoint) == 1
    assert checkpoint.get("other") is None
    assert checkpoint.info("w") == ("float32", (1,))
    assert checkpoint.object_graph() is None
    with pytest.raises(FormatError, match=f"c{DATA} is missing"):
        checkpoint["w"]


def test_reading_makes_no_copy(tmp_path):
    checkpoint = read_checkpoint(save(tmp_path / "c", w=np.arange(2**21)))
    tracemalloc.start()
    array = checkpoint["w"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.05 * array.nbytes
    np.testing.assert_array_equal(array, np.arange(2**21))


def test_index_of_many_blocks(tmp_path):
    tensors = {f"{index}/{'x' * 2000}": index for index in range(300)}
    assert dict(read_checkpoint(save(tmp_path / "c", **tensors))) == tensors


@pytest.mark.parametrize("cut", [1, 63, 64, 127, 8191, 8192, 2**20 - 1, 2**20])
def test_slices_across_shards(tmp_path, cut):
    array = np.random.default_rng(0).integers(0, 255, (cut + 3, 3), np.uint8)
    regions = [(cut, 3, 0, None), (0, cut, 0, 1), (0, cut, 1, 2)]
    checkpoint = read_checkpoint(save_slices(tmp_path / "c", array, regions, "é/w"))
    checkpoint.check_shards()
    assert list(checkpoint) == ["é/w"]
    np.testing.assert_array_equal(checkpoint["é/w"], array)


def test_sliced_strings(tmp_path):
    array = np.array([[b"a", b"bb"], [b"", b"d"]], object)
    checkpoint = read_checkpoint(save_slices(tmp_path / "c", array, [(0, 2, 0, 1), (0, 2, 1, 1)]))
    assert checkpoint["w"].tolist() == array.tolist()


@pytest.mark.parametrize(
    ("regions", "cause"), [([(0, 3, 0, None)], "6 of its 8"), ([(0, 2, 0, None), (1, 2, 0, None)], "overlap")]
)
def test_slices_must_tile(tmp_path, regions, cause):
    with pytest.raises(FormatError, match=cause):
        read_checkpoint(save_slices(tmp_path / "c", np.ones((4, 2)), regions))["w"]


def test_object_graph(tmp_path):
    tf.train.Checkpoint(v=tf.Variable(1.0, name="readable")).write(str(tmp_path / "c"))
    assert read_checkpoint(tmp_path).object_graph().nodes[1].attributes[0].full_name == "readable"


def test_variant_is_refused_alone(tmp_path):
    tf.train.Checkpoint(v=tf.Variable(2.0), it=iter(tf.data.Dataset.range(3))).write(str(tmp_path / "c"))
    checkpoint = read_checkpoint(tmp_path)
    assert checkpoint["v/.ATTRIBUTES/VARIABLE_VALUE"] == 2
    with pytest.raises(UnsupportedError, match="variant"):
        dict(checkpoint)


@pytest.mark.parametrize("suffix", [".index", DATA])
def test_no_flipped_byte_or_cut_changes_a_value(tmp_path, suffix):
    tensors = {"s": [b"ab", b"c"], "w": [1.0, 2.0]}
    file = Path(f"{save(tmp_path / 'c', **tensors)}{suffix}")
    data = file.read_bytes()
    accepted = []
    for position in range(len(data)):
        for damaged in (data[:position], data[:position] + bytes([data[position] ^ 0x81]) + data[position + 1 :]):
            file.write_bytes(damaged)
            try:
                found = {name: array.tolist() for name, array in read_checkpoint(tmp_path / "c").items()}
            except FormatError as error:
                assert str(tmp_path) in str(error)
            else:
                assert found == tensors
                accepted.append(position)
    padding = range(len(data) - 48, len(data) - 8) if suffix == ".index" else []
    assert set(accepted) <= set(padding)


def test_shape_that_the_shard_cannot_fill(tmp_path):
    prefix = save(tmp_path / "c", w=np.zeros((2**14, 2**14, 2**14, 0), np.float32))
    edit_index(prefix, b"\x12\x00", b"\x18\x00")  # Takes the 0 out of the shape.
    with pytest.raises(FormatError, match="cannot hold its 4,398,046,511,104 values"):
        read_checkpoint(prefix)["w"]


def test_big_endian(tmp_path):
    prefix = save(tmp_path / "c", w=np.array([1, 2], ">i4").view("<i4"))
    edit_index(prefix, b"\x08\x01\x1a\x02\x08\x01", b"\x08\x01\x10\x01\x1a\x00")
    assert read_checkpoint(prefix)["w"].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["model.ckpt-5", "", "checkpoint"])
@pytest.mark.parametrize("suffix", ["", ".index", DATA, ".meta"])
def test_any_path_of_a_checkpoint(tmp_path, name, suffix):
    folder = tmp_path / "mödel [1]"
    folder.mkdir()
    save(tmp_path / "c", w=7)
    for part in (".index", DATA):
        shutil.move(tmp_path / f"c{part}", folder / f"{name}{part}")
    (folder / f"{name}.meta").write_bytes(b"unread")
    (folder / f"._{name}.index").write_bytes(b"left by macOS")
    assert read_checkpoint(f"{folder}/{name}{suffix}")["w"] == 7
    assert read_checkpoint(folder)["w"] == 7


@pytest.mark.parametrize("recorded", ["c-2", "./c-2", "/gone/c-2", r"C:\\Users\\a\\c-2", "../other/c-2", "runs/c-2"])
def test_state_file_chooses_within_its_folder(tmp_path, recorded):
    for step in (1, 2, 3):
        save(tmp_path / "run" / f"c-{step}", w=step)
    save(tmp_path / "other" / "c-2", w=-1)
    with pytest.raises(FormatError, match=r"several checkpoints: c-1\.index, c-2\.index, c-3\.index"):
        read_checkpoint(tmp_path / "run")
    (tmp_path / "run/checkpoint").write_bytes(f'\ufeffmodel_checkpoint_path: "{recorded}"\r\n'.encode())
    assert read_checkpoint(tmp_path / "run")["w"] == 2
    assert read_checkpoint(tmp_path / "run/checkpoint")["w"] == 2


def test_missing_and_replaced_files(tmp_path):
    with pytest.raises(FormatError, match="holds no checkpoint"):
        read_checkpoint(tmp_path)
    with pytest.raises(FormatError, match="does not exist"):
        read_checkpoint(tmp_path / "c")
    save(tmp_path / "c", w=np.ones(100))
    (tmp_path / f"c{DATA}").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(FormatError, match=f"c{DATA} is a Git LFS pointer"):
        read_checkpoint(tmp_path)["w"]
    (tmp_path / "c.index").unlink()
    for path in (tmp_path, tmp_path / "c", tmp_path / f"c{DATA}"):
        with pytest.raises(FormatError, match=r"c\.index is missing"):
            read_checkpoint(path)


def test_snappy_agrees_with_tensorflow(tmp_path):
    words = [np.random.default_rng(size).bytes(size) for size in (1, 3, 9, 70, 300)]
    payload = b"".join(words[index] for index in np.random.default_rng(0).integers(0, 5, 400)) + b"a" * 500
    variant = tf.raw_ops.CompressElement(components=[np.frombuffer(payload, np.uint8)])
    proto = tf.make_tensor_proto(0).FromString(tf.io.serialize_tensor(variant).numpy())
    _, start = read_varints(proto.tensor_content, 1)
    # The variant's metadata is a CompressedElement, whose first field is the Snappy data.
    element = message_class("VariantTensorDataProto").FromString(proto.tensor_content[start:]).metadata
    (_, size), start = read_varints(element, 2)
    assert size < len(payload) / 2
    assert _decompress_snappy(element[start : start + size]) == payload


def test_trained_models_agree_with_tensorflow(shared):
    indexes = list((shared / "data/trained-models").rglob("*.index"))
    assert indexes
    for index in indexes:
        ours, theirs = read_checkpoint(index), tf.compat.v1.train.NewCheckpointReader(str(index)[: -len(".index")])
        assert set(ours) == set(theirs.get_variable_to_shape_map())
        for name, array in ours.items():
            np.testing.assert_array_equal(array, np.asarray(theirs.get_tensor(name), array.dtype), strict=True)
