"""How much a file may ask for beyond what it stores. `docs/limits.md` explains each limit."""

import gc
import math
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensorferry.errors import FormatError, TensorferryError


class Limit(NamedTuple):
    variable: str
    default: int
    unit: str

    @property
    def value(self) -> int:
        setting = os.environ.get(self.variable, str(self.default))
        if not setting.isdecimal():
            raise TensorferryError(f"{self.variable} must be a number of {self.unit}, not {setting!r}.")
        return int(setting)

    def check(self, amount: int, claim: str) -> None:
        """`claim` starts the error's sentence, and the amount ends it: "its shape [9, 9] asks for"."""
        if amount > (most := self.value):
            shown = f"{amount:,}" if amount < 10**24 else "more than 10^24"
            raise FormatError(
                f"{claim} {shown} {self.unit}, over the limit of {most:,}. "
                f"If that is intended, set the environment variable {self.variable} to a larger number."
            )


TENSOR_BYTES = Limit("TENSORFERRY_MAX_TENSOR_BYTES", 4 * 2**30, "bytes")
TENSOR_VALUES = Limit("TENSORFERRY_MAX_TENSOR_VALUES", 2**37, "values")
NODES = Limit("TENSORFERRY_MAX_NODES", 5_000_000, "nodes")
NODE_OUTPUTS = Limit("TENSORFERRY_MAX_NODE_OUTPUTS", 100_000, "outputs")
UNPACKED_BYTES = Limit("TENSORFERRY_MAX_UNPACKED_BYTES", 2 * 10**9, "bytes")
ARCHIVE_FILES = Limit("TENSORFERRY_MAX_ARCHIVE_FILES", 20_000, "files")
JSON_BYTES = Limit("TENSORFERRY_MAX_JSON_BYTES", 2**27, "bytes")
NESTING = Limit("TENSORFERRY_MAX_NESTING", 500, "levels")


def check_shape(subject: str, shape: Iterable[int | None] | None) -> None:
    """Refuse a tensor that no machine could hold when the model runs. Sizes that are not known count as 1."""
    sizes = list(shape or ())
    TENSOR_VALUES.check(math.prod(size for size in sizes if size is not None), f"{subject} has shape {sizes}, which is")


_FRAMES_PER_LEVEL = 10
_lock = threading.Lock()
_earlier_limits: list[int] = []
_earlier_thresholds: list[tuple[int, int, int]] = []


@contextmanager
def room_for_nesting() -> Iterator[None]:
    """Raise Python's recursion limit meanwhile: every stage of a conversion recurses into branches and loops.

    The limit is the whole process's, so it goes back when the last thread leaves.
    """
    frames = min(_FRAMES_PER_LEVEL * NESTING.value, 2**30)
    with _lock:
        _earlier_limits.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_earlier_limits[0], 1000 + frames))
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_earlier_limits.pop())


@contextmanager
def fewer_full_collections() -> Iterator[None]:
    """A growing graph sets off garbage collections that free next to nothing, and a full one walks all of torch.

    Those of the youngest objects are cheap, since the cache still holds them.
    """
    with _lock:
        _earlier_thresholds.append(gc.get_threshold())
        young, middle, old = _earlier_thresholds[0]
        gc.set_threshold(young, 1000 * middle, 100 * old)
    try:
        yield
    finally:
        with _lock:
            gc.set_threshold(*_earlier_thresholds.pop())
