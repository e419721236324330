"""Where the records of plain files are."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry.records.files.blocks import Block
from tensorferry.records.files.cache import remembered
from tensorferry.records.files.containers import open_container
from tensorferry.records.files.streams import FRAME_OVERHEAD, LocalFile, Progress
from tensorferry.records.native import _core

Edges = NDArray[Any]
"""Where each record begins, and at last where the last one ends."""

_HEADERS_AT_ONCE = 1 << 14


class Offsets:
    """Finds records by their item, which counts through all the files from 0."""

    def __init__(
        self, paths: Sequence[str], edges: Sequence[Edges], first_numbers: Sequence[int], *, in_containers: bool = False
    ) -> None:
        """Records in containers are fetched by their numbers, and their edges only give a guess at their sizes."""
        self.paths, self.in_containers = paths, in_containers
        self.encoded_paths = list(map(os.fsencode, paths))
        self.counts = [len(part) - 1 for part in edges]
        self._bases = np.cumsum([0, *self.counts], dtype=np.int64)
        self._first_numbers = np.array(first_numbers, np.int64)
        ends = [int(part.max()) for part in edges]
        self._edges = np.concatenate([[], *edges], dtype=_edge_type(max(ends, default=0)), casting="unsafe")
        self.total_bytes = sum(ends) - sum(int(part[0]) for part in edges)

    def __len__(self) -> int:
        return int(self._bases[-1])

    def locate(self, items: NDArray[np.int64], pool: _core.Pool | None = None) -> NDArray[np.void]:
        return _core.locate(items, self._bases, self._first_numbers, self._edges, pool)


def read_edges(path: str, progress: Progress | None = None) -> Edges:
    """Of a local file, from the cache or else from its headers. They stop short of the file's end at damage."""
    return remembered(path, "edges", lambda: _walk_headers(path, progress))


def guess_edges(path: str) -> Edges:
    """Of a container."""
    with open_container(path) as container:
        return np.arange(container.count + 1) * (container.record_bytes() + FRAME_OVERHEAD)


def edges_of(blocks: Iterable[Block], first_number: int = 0) -> tuple[Edges, NDArray[np.bool_]]:
    """From a scan, which may have skipped damage. The second array says which records are there."""
    found = [[block.rows[field].copy() for field in ("number", "offset", "size")] for block in blocks]
    numbers, offsets, sizes = np.concatenate([np.empty((3, 0), np.int64), *found], axis=1)
    places = numbers - first_number
    edges, is_there = np.zeros(places.max(initial=-1) + 2, np.int64), np.zeros(places.max(initial=-1) + 1, bool)
    edges[places + 1] = offsets + sizes + FRAME_OVERHEAD
    edges[places], is_there[places] = offsets, True
    return edges, is_there


def _walk_headers(path: str, progress: Progress | None) -> Edges:
    with closing(LocalFile(path, None)) as file:
        size, offset = file.size_at_open or 0, 0
        parts = [np.zeros(1, _edge_type(size))]
        while len(ends := _core.frame_ends(file.descriptor, size, offset, _HEADERS_AT_ONCE)):
            if progress:
                progress(int(ends[-1]) - offset)
            offset = int(ends[-1])
            parts.append(ends.astype(parts[0].dtype))
    return np.concatenate(parts)


def _edge_type(file_size: int) -> type[np.integer[Any]]:
    return np.uint32 if file_size < 2**32 else np.int64
