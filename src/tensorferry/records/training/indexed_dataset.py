"""A map-style data set: any record by its number."""

import operator
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from tensorferry.errors import TensorferryError
from tensorferry.io.remote_urls import Url, locate
from tensorferry.records.decode.batches import BatchDecoder
from tensorferry.records.decode.inference import parse_strictly
from tensorferry.records.decode.ragged import Ragged
from tensorferry.records.decode.spec import Spec, checked_spec
from tensorferry.records.engine.pipeline import Cut, decode, job_of
from tensorferry.records.errors import RecordError, not_an_example
from tensorferry.records.files.blocks import Block, frame_bytes_of
from tensorferry.records.files.containers import container_of
from tensorferry.records.files.finding import find_files
from tensorferry.records.files.gathering import gathering_type
from tensorferry.records.files.index import find_index, read_offsets, require_uncompressed, scan_offsets, stale_index
from tensorferry.records.files.offsets import Edges, Offsets, guess_edges
from tensorferry.records.files.paths import PathLike, Paths, absolute, ask_each
from tensorferry.records.files.random_access import RandomAccess
from tensorferry.records.files.scanning import Source
from tensorferry.records.files.streams import FRAME_OVERHEAD, HEADER_SIZE, Bytes
from tensorferry.records.native import _core
from tensorferry.records.training.tensors import to_tensors


class IndexedDataset(Dataset[dict[str, Any]]):
    """A map-style data set, which reads any Example by its number. An item is a dict of tensors and bytes.

    Args:
        paths: Uncompressed TFRecord files, or ArrayRecord or Parquet files, named as for `read_records`.
        spec: The features to read. An item is then one row of a batch. Without a spec, numbers are 1-D tensors.
        index: One index in DALI's format for each file. By default FILE.idx is used if it exists, and otherwise the
            file is scanned.
        allow_missing_shards: Read a set of shards even if it is not whole.
    """

    def __init__(
        self,
        paths: Paths,
        spec: Spec | None = None,
        *,
        index: PathLike | Sequence[PathLike] | None = None,
        allow_missing_shards: bool = False,
    ) -> None:
        self._paths = [absolute(path) for path in find_files(paths, allow_missing_shards)]
        self._files = [RandomAccess(path) for path in self._paths]
        self._indexes = _choose_indexes(self._paths, index)
        in_containers = index is None and _are_containers(self._paths)
        edges = list(map(guess_edges, self._paths) if in_containers else map(_edges, self._paths, self._indexes))
        self._offsets = Offsets(self._paths, edges, [0] * len(edges), in_containers=in_containers)
        self._is_remote = any(isinstance(path, Url) for path in self._paths)
        self.spec = None if spec is None else checked_spec(spec)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, number: int) -> dict[str, Any]:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """What a DataLoader calls, to fetch a whole batch at once."""
        block = self._read(numbers)
        if self.spec is None:
            return [to_tensors(_parse(block, index, record)) for index, record in enumerate(_core.payloads(block))]
        decoder = BatchDecoder(Source(self._paths), self.spec)
        # No epoch is known here, so a random decoder follows torch's generator, as the transforms of torchvision do.
        is_random = any(column.is_random for column in decoder.columns)
        stages = decoder.decoding([int(torch.randint(2**62, ())) if is_random else 0]) + decoder.padding()
        parts = decode(decoder, job_of([block], [Cut(1)] * len(block)), stages)
        if parts and parts[-1].fault:
            raise parts[-1].fault
        return [{key: _only_row(value) for key, value in to_tensors(part.values).items()} for part in parts]

    def record(self, number: int) -> bytes:
        """The bytes of one record, whatever message they hold."""
        return _core.payloads(self._read([number]))[0]

    def _read(self, numbers: Sequence[int]) -> Block:
        items = np.array(list(map(self._item, numbers)), np.int64)
        rows = self._offsets.locate(items)
        if self._is_remote and not self._offsets.in_containers:
            block = self._fetch(rows)
        else:
            block = gathering_type(self._offsets)(self._offsets, items, rows, _core.Pool()).block(0, len(rows))
        intact, fault = block.intact_part()
        if fault:
            if not self._offsets.in_containers:
                self._check_header(block, len(intact))
            raise fault
        return intact

    def _item(self, number: int) -> int:
        if not -len(self) <= operator.index(number) < len(self):
            raise IndexError(f"There is no record {number} among {len(self)}.")
        return operator.index(number) % len(self)

    def _fetch(self, rows: NDArray[np.void]) -> Block:
        _core.lay_out(rows, np.arange(len(rows)), np.array([len(rows)]), 0)
        block = Block(np.zeros(frame_bytes_of(rows), np.uint8), rows, self._paths)
        for file, run in groupby(range(len(rows)), key=lambda index: rows["file"][index]):
            self._files[file].fill([(int(rows["offset"][index]), _frame(block, index)) for index in run])
        for index in range(len(rows)):
            self._check_header(block, index)
        return block

    def _check_header(self, block: Block, index: int) -> None:
        if _core.claimed_size(_frame(block, index)) != block.rows["size"][index]:
            place, named = block.place(index), self._indexes[block.rows["file"][index]]
            advice = stale_index(place.path, named, "they disagree here") if named else "Make the data set again."
            raise RecordError.at(place, "is not where it was: the file has changed or is damaged", str(advice))


def _are_containers(paths: list[str]) -> bool:
    kinds = ask_each(container_of, paths)
    for path, kind in zip(paths, kinds, strict=True):
        if kind and not all(kinds):
            raise TensorferryError(f"{path} is {kind}, among TFRecord files. Make a data set of each, and join those.")
        if kind == "ArrayRecord" and isinstance(path, Url):
            raise TensorferryError(f"{path} would be downloaded for each batch. Copy it here, or use RecordDataset.")
    return any(kinds)


def _edges(path: str, index: str | None) -> Edges:
    require_uncompressed(path)
    return read_offsets(path, index) if index else scan_offsets(path)


def _frame(block: Block, index: int) -> Bytes:
    start = block.rows["start"][index] - HEADER_SIZE
    return block.data[start : start + block.rows["size"][index] + FRAME_OVERHEAD]


def _choose_indexes(paths: list[str], index: PathLike | Sequence[PathLike] | None) -> list[str | None]:
    if index is None:
        return [find_index(path) for path in paths]
    given = list(index) if isinstance(index, Iterable) and not isinstance(index, str | bytes) else [index]
    if len(given) != len(paths):
        raise TensorferryError(f"index must name one index for each of the {len(paths)} files, not {len(given)}.")
    return [locate(path) for path in given]


def _parse(block: Block, index: int, record: bytes) -> dict[str, Any]:
    try:
        return parse_strictly(_core.ExampleParser().example, record)
    except _core.MalformedError:
        raise not_an_example(block.place(index)) from None


def _only_row(batch: Any) -> Any:
    return batch.values if isinstance(batch, Ragged) else batch[0]
