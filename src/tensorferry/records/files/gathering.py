"""Read records from all over plain files, in the order in which they lie there."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry.errors import FormatError
from tensorferry.records.errors import TruncatedError
from tensorferry.records.files.blocks import Block, frame_bytes_of, framed
from tensorferry.records.files.containers import open_container
from tensorferry.records.files.offsets import Offsets
from tensorferry.records.files.streams import FRAME_OVERHEAD, NO_BYTES
from tensorferry.records.native import _core

ROW_COST = 2 * _core.ROW.itemsize + 64  # A row and one of the next gathering, their items, and the sorting of those

_PORTION_BYTES = 4 << 20
_PAGE = 4096
_DAMAGED_FRAME = _core.frame(b"")[:-4] + bytes(4)  # Its checksum fails, so it is met as any damaged record is.


class Shelf(NamedTuple):
    """Successive rows that share a buffer. It is free once they have all been taken and decoded."""

    records: int
    frame_bytes: int


class Gathering:
    """The more records it has, the closer they lie, and the more reads can be joined. Threads share the reading."""

    def __init__(
        self,
        offsets: Offsets,
        items: NDArray[np.int64],
        rows: NDArray[np.void],
        pool: _core.Pool,
        shelves: Sequence[Shelf] = (),
        room: int = 0,
    ) -> None:
        """It overwrites `items`. Each shelf takes at least `room` bytes, so that all can reuse one another's memory."""
        self._shelves, self._room = shelves or [Shelf(len(rows), frame_bytes_of(rows))], room
        self._offsets, self._items, self._rows, self._pool = offsets, items, rows, pool
        self._untaken = [shelf.records for shelf in self._shelves]
        self._stops = np.cumsum(self._untaken, dtype=np.int64)
        self._changes = threading.Condition()
        self._waiting: deque[NDArray[np.int64]] | None = None
        self._unfinished = 0
        self._failure: BaseException | None = None

    def read(self, share: float = 1) -> None:
        """Read until this share of the whole has been taken on, here or by other threads."""
        while (portion := self._claim(share)) is not None:
            try:
                self._read_portion(portion)
            except BaseException as error:
                self._failure = error
            with self._changes:
                self._unfinished -= 1
                self._changes.notify_all()

    def block(self, start: int, stop: int) -> Block:
        """Of rows on one shelf, which can be taken only once."""
        self.read()
        with self._changes:
            self._changes.wait_for(lambda: not self._unfinished)
        if self._failure:
            raise self._failure
        return self._block(start, stop)

    def _block(self, start: int, stop: int) -> Block:
        shelf = int(self._stops.searchsorted(stop))
        with self._changes:
            data = self._buffers[shelf]
            self._untaken[shelf] -= stop - start
            if not self._untaken[shelf]:
                self._buffers[shelf] = NO_BYTES
        return Block(data, self._rows[start:stop], self._offsets.paths)

    def _claim(self, share: float) -> NDArray[np.int64] | None:
        with self._changes:
            if self._waiting is None:
                size = sum(shelf.frame_bytes for shelf in self._shelves)
                self._waiting = deque(np.array_split(self._prepare(), max(round(size / _PORTION_BYTES), 1)))
                self._portions = self._unfinished = len(self._waiting)
            return self._waiting.popleft() if len(self._waiting) > (1 - share) * self._portions else None

    def _prepare(self) -> NDArray[np.int64]:
        """Make room, and return the order in which to read."""
        self._buffers = [self._pool.take(max(shelf.frame_bytes + _PAGE, self._room)) for shelf in self._shelves]
        order = _sorting_order(self._items)
        # The kernel copies fastest to the same place in a page.
        start = (int(self._rows["offset"][order[0]]) - self._buffers[0].ctypes.data) % _PAGE if len(order) else 0
        _core.lay_out(self._rows, order, self._stops, start)
        return order

    def _read_portion(self, order: NDArray[np.int64]) -> None:
        if failure := _core.gather(tuple(self._buffers), self._stops, self._rows, order, self._offsets.encoded_paths):
            file, errno = failure
            path, rows = self._offsets.paths[file], self._rows[order]
            if errno:
                raise FormatError(f"{path} cannot be read: {os.strerror(errno)}.")
            is_gone = (rows["file"] == file) & (rows["offset"] + rows["size"] + FRAME_OVERHEAD > os.path.getsize(path))
            place = Block(NO_BYTES, rows, self._offsets.paths).place(int(is_gone.argmax()))
            raise TruncatedError.at(place, "is gone: the file shrank after the data set was made")


class _ContainerGathering(Gathering):
    def _prepare(self) -> NDArray[np.int64]:
        self._frames = np.empty(len(self._rows), object)
        self._rows["offset"] = -1
        return _sorting_order(self._items)

    def _read_portion(self, order: NDArray[np.int64]) -> None:
        files = self._rows["file"][order]
        for run in np.split(order, np.flatnonzero(np.diff(files)) + 1) if len(order) else ():
            with open_container(self._offsets.paths[self._rows["file"][run[0]]]) as container:
                for index, record in zip(run, container.read(self._rows["number"][run].tolist()), strict=True):
                    self._frames[index] = _DAMAGED_FRAME if record is None else _core.frame(record)

    def _block(self, start: int, stop: int) -> Block:
        frames = self._frames[start:stop].tolist()
        self._frames[start:stop] = None
        return framed(frames, self._rows[start:stop], self._offsets.paths, verified=False)


def gathering_type(offsets: Offsets) -> type[Gathering]:
    return _ContainerGathering if offsets.in_containers else Gathering


def _sorting_order(items: NDArray[np.int64]) -> NDArray[np.int64]:
    """As `argsort`, in place. Sorting values that carry their places in their low bits is several times as fast."""
    bits = len(items).bit_length()
    if int(items.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(items)
    items <<= bits
    items |= np.arange(len(items))
    items.sort()
    items &= (1 << bits) - 1
    return items
