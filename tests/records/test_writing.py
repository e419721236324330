import os
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from records.cases import from_protobuf

from tensorferry import TensorferryError
from tensorferry.errors import OutputError
from tensorferry.records import RecordWriter, read_records


@pytest.mark.parametrize(
    ("name", "compression", "tf_name"),
    [("a", None, ""), ("a.gz", None, "GZIP"), ("a.zlib", None, "ZLIB"), ("a", "GZIP", "GZIP"), ("a.gz", "none", "")],
)
@pytest.mark.parametrize("count", [0, 3000])
def test_tensorflow_reads_what_is_written(write, tf, name, compression, tf_name, count):
    records = [np.random.default_rng(i).bytes(i) for i in range(count)]
    path = write(records, name, compression=compression)
    batches = tf.data.TFRecordDataset(str(path), tf_name).batch(3000).as_numpy_iterator()
    assert [record for batch in batches for record in batch] == records


@pytest.mark.parametrize(
    ("value", "dtype", "values"),
    [
        (True, "int64", [1]),
        (-(2**63), "int64", [-(2**63)]),
        ([2**63 - 1, -1], "int64", [2**63 - 1, -1]),
        (range(2), "int64", [0, 1]),
        (np.uint8(7), "int64", [7]),
        (np.array([5], np.uint64), "int64", [5]),
        (np.arange(4).reshape(2, 2).T, "int64", [0, 2, 1, 3]),
        (np.array([1, 2], ">i8"), "int64", [1, 2]),
        ([np.array([1]), [2, np.int32(3)]], "int64", [1, 2, 3]),
        (np.empty(0, np.int32), "int64", []),
        (torch.tensor([True, False]), "int64", [1, 0]),
        ([1, 2.5], "float32", ["1.0", "2.5"]),
        (float("inf"), "float32", ["inf"]),
        (np.array([np.nan, -0.0, 1e-300]), "float32", ["nan", "-0.0", "0.0"]),
        (np.array([1.5], ml_dtypes.bfloat16), "float32", ["1.5"]),
        (torch.ones(1, dtype=torch.bfloat16, requires_grad=True), "float32", ["1.0"]),
        ("é", "bytes", ["é".encode()]),
        (b"", "bytes", [b""]),
        ([b"a\0", "b", bytearray(b"c")], "bytes", [b"a\0", b"b", b"c"]),
        (np.array([["a"], ["bc"]]), "bytes", [b"a", b"bc"]),
        (np.empty(0, object), "bytes", []),
        ([], None, []),
        (None, None, []),
    ],
)
def test_values(write, tf, value, dtype, values):
    example, sequence = read_records(write([{"x": value}, ({"c": value}, {"x": [value, value]})]))
    sequence = tf.train.SequenceExample.FromString(sequence)
    features = [tf.train.Example.FromString(example).features.feature["x"], sequence.context.feature["c"]]
    features += sequence.feature_lists.feature_list["x"].feature
    assert [from_protobuf(feature) for feature in features] == [(dtype, values)] * 4


@pytest.mark.parametrize(
    "value", [2**63, [2**63, -1], np.array([2**63], np.uint64), 1e39, np.array([1e39]), 1j, [1, "a"], {"a": 1}, [None]]
)
def test_a_value_that_would_change_is_refused(write, tmp_path, value):
    with pytest.raises(TensorferryError, match="Feature 'x'"):
        write([{"x": value}])
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("item", ["text", {1: 2}, ({}, {"x": "abc"}), ({}, {"x": 3})])
def test_other_wrong_input(write, item):
    with pytest.raises(TensorferryError):
        write([item])


def test_shards_take_records_in_turn(tmp_path):
    with RecordWriter(tmp_path / "train.tfrecord@3") as writer:
        for number in range(7):
            writer.write(b"%d" % number)
    assert sorted(os.listdir(tmp_path)) == [f"train.tfrecord-0000{shard}-of-00003" for shard in range(3)]
    assert [b"".join(read_records(path)) for path in writer.paths] == [b"036", b"14", b"25"]
    with pytest.raises(OutputError, match="closed"):
        writer.write(b"late")


def test_nothing_is_overwritten_or_left_behind(write, tmp_path):
    path = write([b"old"])
    with pytest.raises(OutputError, match="force"):
        RecordWriter(path)
    with pytest.raises(FileNotFoundError), RecordWriter(path, force=True) as writer:
        writer.write(bytes(3 << 20))
        (tmp_path / "absent").read_bytes()
    assert os.listdir(tmp_path) == [path.name]
    assert list(read_records(path)) == [b"old"]


def test_a_writer_that_is_never_closed_says_so(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        RecordWriter(tmp_path / "a").write(b"x")
    assert not os.listdir(tmp_path)


def test_a_kill_leaves_no_output(tmp_path):
    code = """
import os, signal, sys
from tensorferry.records import RecordWriter
with RecordWriter(sys.argv[1]) as writer:
    for _ in range(10):
        writer.write(bytes(1 << 20))
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "a@2"], check=False).returncode == -signal.SIGKILL
    assert all(name.startswith(".") for name in os.listdir(tmp_path))
    with pytest.raises(TensorferryError, match="no record files"):
        read_records(tmp_path)


def test_a_failed_write_leaves_nothing_even_if_its_error_is_swallowed(tmp_path):
    code = """
import resource, sys
from tensorferry import TensorferryError
from tensorferry.records import RecordWriter
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
writer = RecordWriter(sys.argv[1])
for step in (lambda: writer.write(bytes(2 << 20)), writer.close):
    try:
        step()
    except TensorferryError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a"], text=True)
    assert "could not be written" in output
    assert "earlier error" in output
    assert not os.listdir(tmp_path)
