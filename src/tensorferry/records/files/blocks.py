"""A block is a run of records in one buffer: the unit in which they move from files to decoders."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry.records.errors import Place, RecordError, bad_checksum
from tensorferry.records.files.streams import FRAME_OVERHEAD, HEADER_SIZE
from tensorferry.records.native import _core


@dataclass(slots=True)
class Block:
    data: NDArray[Any]
    """Bytes. For steps that stay with their episodes it holds those, and a row's `start` is an index into it."""
    rows: NDArray[np.void]
    """One `_core.ROW` a record. Its `file` is an index into `paths`."""
    paths: Sequence[str]
    verified: bool = False
    """Whether the payloads have been checked against their checksums. The headers always have."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: slice | NDArray[Any]) -> "Block":
        return Block(self.data, self.rows[selection], self.paths, self.verified)

    def place(self, index: int) -> Place:
        row = self.rows[index]
        return Place(self.paths[row["file"]], int(row["number"]), int(row["offset"]))

    def intact_part(self) -> tuple["Block", RecordError | None]:
        """The records before the first bad checksum, and the error for that one."""
        count = len(self) if self.verified else _core.count_intact(self)
        intact = Block(self.data, self.rows[:count], self.paths, verified=True)
        return intact, bad_checksum(self.place(count)) if count < len(self) else None


def framed(frames: Sequence[bytes], rows: NDArray[np.void], paths: Sequence[str], *, verified: bool = True) -> Block:
    """Lay frames end to end. Their `rows` are given the starts and sizes."""
    sizes = np.fromiter(map(len, frames), np.int64, len(frames))
    rows["start"], rows["size"] = np.cumsum(sizes) - sizes + HEADER_SIZE, sizes - FRAME_OVERHEAD
    return Block(np.frombuffer(b"".join(frames), np.uint8), rows, paths, verified)


def find_row(blocks: Sequence[Block], index: int) -> tuple[int, int]:
    for number, block in enumerate(blocks):
        if index < len(block):
            return number, index
        index -= len(block)
    raise IndexError(index)


def place_in(blocks: Sequence[Block], index: int) -> Place:
    number, row = find_row(blocks, index)
    return blocks[number].place(row)


def in_whole_batches(blocks: Iterator[Block], batch_size: int, most_batches: int) -> Iterator[list[Block]]:
    """Regroup records so that each group holds whole batches. The last, or the one before a fault, may be short."""
    group: list[Block] = []
    count = 0
    try:
        for block in blocks:
            while count + len(block) >= batch_size:
                taken = min((count + len(block)) // batch_size, most_batches) * batch_size - count
                yield [*group, block[:taken]]
                group, count, block = [], 0, block[taken:]
            if block:
                group.append(block)
                count += len(block)
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group


def frame_bytes_of(rows: NDArray[np.void]) -> int:
    return int(rows["size"].sum()) + len(rows) * FRAME_OVERHEAD


def joined_rows(parts: Sequence[NDArray[np.void]]) -> NDArray[np.void]:
    """As `np.concatenate`, which copies a field at a time."""
    return parts[0] if len(parts) == 1 else np.concatenate([part.view(np.int64) for part in parts]).view(_core.ROW)
