import json

import numpy as np
import pytest
import tensorflow as tf

import tensorferry
from tensorferry.errors import FormatError
from tensorferry.formats.checkpoint import read_checkpoint

v1 = tf.compat.v1


def save(file, **tensors):
    tf.raw_ops.Save(filename=str(file), tensor_names=list(tensors), data=[*tensors.values()])
    return file


def save_slice(file, specification, piece):
    tf.raw_ops.SaveSlices(filename=str(file), tensor_names=["w"], shapes_and_slices=[specification], data=[piece])


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_every_dtype(tmp_path, shape):
    values = np.asarray(np.random.default_rng(0).uniform(-7, 7, shape))
    names = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
    arrays = {name: (abs(values) if name == "uint8" else values) for name in names.split()}
    arrays = {
        name: np.asarray(array * (1 + 2j) if "complex" in name else array).astype(name)
        for name, array in arrays.items()
    }
    arrays["string"] = np.full(shape, b"a\0b", object)
    checkpoint = read_checkpoint(save(tmp_path / "model.ckpt", **arrays))
    assert list(checkpoint) == sorted(arrays)
    for name, expected in arrays.items():
        assert checkpoint.info(name) == (name, shape)
        np.testing.assert_array_equal(checkpoint[name], expected, strict=True)
        assert checkpoint[name].flags.writeable


def test_tensors_in_many_blocks(tmp_path):
    tensors = {f"layer{index}/w": np.arange(index * 9000, dtype=np.float32) for index in range(12)}
    checkpoint = read_checkpoint(save(tmp_path / "weights", **tensors))
    for name, expected in tensors.items():
        np.testing.assert_array_equal(checkpoint[name], expected, strict=True)


def test_slices_across_shards(tmp_path):
    array = np.arange(12.0).reshape(4, 3)
    shards = [tmp_path / f"c-7-0000{number}-of-00003" for number in range(3)]
    save_slice(shards[0], "4 3 3,1:-", array[3:])
    save_slice(shards[1], "4 3 0,3:0,1", array[:3, :1])
    save_slice(shards[2], "4 3 0,3:1,2", array[:3, 1:])
    for path in (tmp_path, tmp_path / "c-7", tmp_path / "c-7-?????-of-00003", shards[1]):
        np.testing.assert_array_equal(read_checkpoint(path)["w"], array)
    assert read_checkpoint(tmp_path).index_files == shards
    save_slice(shards[2], "4 3 0,3:1,1", array[:3, 1:2])
    with pytest.raises(FormatError, match="9 of its 12"):
        read_checkpoint(tmp_path)["w"]
    shards[2].unlink()
    with pytest.raises(FormatError, match="00002-of-00003 is missing"):
        read_checkpoint(shards[0])


def test_no_flipped_byte_or_cut_changes_a_value(tmp_path):
    tensors = {"s": [b"ab", b"c"], "w": [1.0, 2.0]}
    file = save(tmp_path / "c", **tensors)
    data = file.read_bytes()
    for position in range(len(data)):
        for damaged in (data[:position], data[:position] + bytes([data[position] ^ 0x81]) + data[position + 1 :]):
            file.write_bytes(damaged)
            try:
                assert {name: array.tolist() for name, array in read_checkpoint(file).items()} == tensors
            except FormatError as error:
                assert str(file) in str(error)
    file.write_bytes(data[:-20])
    with pytest.raises(FormatError, match="cut short"):
        read_checkpoint(file)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_saver_s_files_serve_everywhere(command, tmp_path, sharded):
    x = np.ones((1, 4), np.float32)
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        kernel = v1.get_variable("kernel", [4, 2], partitioner=v1.fixed_size_partitioner(2))
        with tf.device("/cpu:1"):
            bias = v1.get_variable("bias", [2])
        y = tf.add(v1.placeholder(tf.float32, [None, 4], "x") @ kernel, bias, name="y")
        saver = v1.train.Saver(write_version=1, sharded=sharded)
        for step in (1, 2):
            session.run(v1.global_variables_initializer())
            saved = saver.save(session, str(tmp_path / "model.ckpt"), step)
        expected = session.run(y, {"x:0": x})
    for path in (tmp_path, saved, tmp_path / "model.ckpt-2", tmp_path / "model.ckpt-2.meta"):
        checkpoint = read_checkpoint(path)
        np.testing.assert_allclose(x @ checkpoint["kernel"] + checkpoint["bias"], expected, atol=1e-6)
        listed = json.loads(command("weights", path, "--json").out)["weights"]
        assert [entry["name"] for entry in listed] == ["bias", "kernel"]
        (result,) = tensorferry.load(path, inputs="x", outputs="y")(x).values()
        np.testing.assert_allclose(result.detach(), expected, atol=1e-6)
    (tmp_path / "checkpoint").unlink()
    with pytest.raises(FormatError, match="several checkpoints"):
        read_checkpoint(tmp_path)
