"""Find the slices of a batch that go through a chain of kernels fastest. All give the same bits."""

from typing import NamedTuple

MOST_WORKSPACE_BYTES = 64 << 20
# About what the cache of one core holds, and the cache that the cores share.
_OWN_CACHE_BYTES = 1 << 20
_SHARED_CACHE_BYTES = 8 << 20
_TRIES_OF_A_SLICING = 3


class Slicing(NamedTuple):
    samples: int  # of a slice
    lanes: int  # the slices that run side by side
    threads: int  # of a slice


def likely_slicings(batch: int, sample_bytes: int, threads: int) -> list[Slicing]:
    """Either all threads share each slice, or each has slices of its own and never waits for the others."""

    def fitting(room: int, lanes: int) -> Slicing:
        most = max(room // lanes // max(sample_bytes, 1), 1)
        rounds = -(-batch // (most * lanes))
        return Slicing(-(-batch // (rounds * lanes)), lanes, threads // lanes)

    slicings = [fitting(_SHARED_CACHE_BYTES, 1), fitting(MOST_WORKSPACE_BYTES, 1)]
    if batch >= threads and threads * sample_bytes <= MOST_WORKSPACE_BYTES:
        slicings += [fitting(room, threads) for room in (_OWN_CACHE_BYTES * threads, _SHARED_CACHE_BYTES)]
    return list(dict.fromkeys(slicings))


class SliceChooser:
    """The first real calls try each slicing in turn, so no work is done twice."""

    def __init__(self, batch: int, sample_bytes: int, threads: int) -> None:
        self._seconds: dict[Slicing, list[float]] = {each: [] for each in likely_slicings(batch, sample_bytes, threads)}
        self.chosen = next(iter(self._seconds)) if len(self._seconds) == 1 else None

    def next(self) -> Slicing:
        return self.chosen or min(self._seconds, key=lambda slicing: len(self._seconds[slicing]))

    def took(self, slicing: Slicing, seconds: float) -> None:
        if self.chosen is None:
            self._seconds[slicing].append(seconds)
            if min(map(len, self._seconds.values())) >= _TRIES_OF_A_SLICING:
                self.chosen = min(self._seconds, key=lambda slicing: min(self._seconds[slicing]))
