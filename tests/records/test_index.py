import importlib.util
import os
import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tensorferry import TensorferryError
from tensorferry.records import FixedLen, IndexedDataset, RecordError, TruncatedError, VarLen, read_records, write_index


def rows(start, stop):
    return [{"id": i, "tags": range(i % 4), "name": f"n{i}"} for i in range(start, stop)]


def test_the_index_is_the_tfrecord_packages(write, tmp_path):
    path = write(rows(0, 200))
    # By its file, because that package and TensorFlow cannot be imported together.
    tool = Path(importlib.util.find_spec("tfrecord").origin).parent / "tools/tfrecord2idx.py"
    runpy.run_path(str(tool))["create_index"](path, tmp_path / "theirs")
    assert write_index(path) == 200
    assert (tmp_path / "data.tfrecord.idx").read_bytes() == (tmp_path / "theirs").read_bytes()
    assert IndexedDataset(path, index=tmp_path / "theirs")[150]["id"].tolist() == [150]
    with pytest.raises(TensorferryError, match="force"):
        write_index(path)
    with pytest.raises(TensorferryError, match="itself"):
        write_index(path, path, force=True)


def test_items_by_number_with_and_without_index_files(write, tmp_path):
    paths = [write(rows(0, 7), "a"), write([], "b"), write(rows(7, 20), "c")]
    write_index(paths[1])
    write_index(paths[2])
    dataset = IndexedDataset(
        tmp_path, {"id": FixedLen((), "int64"), "tags": VarLen("int64"), "name": FixedLen((), "bytes")}
    )
    assert [item["id"].item() for item in dataset] == list(range(20))
    assert (dataset[-1]["id"].shape, dataset[-1]["tags"].tolist(), dataset[-1]["name"]) == ((), [0, 1, 2], b"n19")
    assert [dataset.record(number) for number in range(20)] == list(read_records(paths))
    with pytest.raises(IndexError):
        dataset[20]


def test_a_shuffling_dataloader(write):
    dataset = IndexedDataset(write(rows(0, 50)), {"id": FixedLen((), "int64"), "tags": VarLen("int64", pad_to=3)})
    batches = list(DataLoader(dataset, 16, shuffle=True, num_workers=1, generator=torch.Generator().manual_seed(0)))
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == list(range(50))
    assert batches[0]["tags"].shape == (16, 3)


def test_an_index_saved_on_windows(write, tmp_path):
    path = write(rows(0, 5))
    write_index(path, index := tmp_path / "data.tfindex")
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b" \r\n") + b"\r\n")
    assert len(IndexedDataset(path, index=index)) == 5


@pytest.mark.parametrize("changed", [[b"a", b"bbb"] * 3, [b"a", b"bbb"], [b"bbb", b"a"] * 2, []])
def test_a_stale_index_is_noticed(write, changed):
    write_index(write([b"a", b"bbb"] * 2))
    with pytest.raises(TensorferryError, match=r"stale.*records index --force"):
        IndexedDataset(write(changed))


def test_staleness_that_the_sample_misses_is_noticed_at_the_record(write):
    records = [bytes(i % 2) for i in range(1000)]
    write_index(write(records))
    records[2:4] = records[3], records[2]
    dataset = IndexedDataset(write(records))
    with pytest.raises(RecordError, match="stale"):
        dataset.record(2)


@pytest.mark.parametrize(
    "text", ["0 17 3\n", "0\n", "a b\n", "0 1e99\n", "0 -17\n", "1 17\n", "0 " + "9" * 30, "\0\xff"]
)
def test_a_broken_index(write, tmp_path, text):
    (tmp_path / "index").write_text(text, "latin-1")
    with pytest.raises(TensorferryError, match="index"):
        IndexedDataset(write([b"a"]), index=tmp_path / "index")


def test_compressed_damaged_and_shrunk_files(write):
    for use in (write_index, IndexedDataset):
        with pytest.raises(TensorferryError, match="compressed with gzip"):
            use(write([b"a"], "a.gz"))
    dataset = IndexedDataset(path := write([b"aaaa", b"bbbb"]))
    path.write_bytes(path.read_bytes().replace(b"aaaa", b"aaab"))
    os.truncate(path, 30)
    with pytest.raises(RecordError, match="checksum"):
        dataset.record(0)
    with pytest.raises(TruncatedError):
        dataset.record(1)
