"""Run neighbouring compiled kernels in one native call, with the results between them in memory that is used again."""

import ctypes
import itertools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch

from tensorferry.runtime.fast.recorder import RecordedStep
from tensorferry.runtime.fast.slicing import MOST_WORKSPACE_BYTES, SliceChooser

# The places of the C source's `Operand` that are none of the chain's tensors.
_IN_WORKSPACE = -1
_ABSENT = -2
_WORKSPACES = threading.local()


class KernelChain:
    """Each kernel treats the samples of a batch apart, so any slice of it can go through the whole chain alone.

    A buffer is the memory that a kernel fills, and goes by that result's slot. `needed` are slots read after the chain.
    """

    def __init__(self, steps: Sequence[RecordedStep], forms: Sequence[Any], needed: set[int]) -> None:
        buffers, kernels = _buffers_of(steps), [step.kernel for step in steps if step.kernel]
        self.reads = sorted({slot for step in steps for slot in step.reads} - buffers.keys())
        self.writes = sorted(needed & buffers.keys())
        kept = sorted({buffers[slot] for slot in self.writes})
        places = {slot: place for place, slot in enumerate(self.reads + kept)}
        self._kernels, self._batch = kernels, kernels[0].batch
        sizes = {slot: math.prod(forms[slot][0]) // self._batch for slot in (*self.reads, *buffers)}
        offsets, self._room = _packed_buffers(_lifetimes(steps, buffers), sizes, set(kept))

        def operand(slot: int) -> tuple[int, int, int]:
            buffer = buffers.get(slot, slot)
            return (places[buffer], 0, sizes[slot]) if buffer in places else (_IN_WORKSPACE, offsets[buffer], 0)

        fields: list[int] = []
        for step in steps:
            if step.kernel:
                x, residual, *_ = *map(operand, step.reads), (_ABSENT, 0, 0)
                fields += (ctypes.addressof(step.kernel.layer), *x, *residual, *operand(step.writes[0]))
        self._links = (ctypes.c_int64 * len(fields))(*fields)
        self._addresses = ctypes.c_void_p * len(places)
        self._new = [forms[buffer] for buffer in kept]
        self._views = [
            (slot, places[buffers[slot]], None if forms[slot] == forms[buffers[slot]] else forms[slot])
            for slot in self.writes
        ]
        self.slices = SliceChooser(self._batch, 4 * self._room, torch.get_num_threads())

    def run(self, tensors: list[Any]) -> bool:
        operands = [tensors[slot] for slot in self.reads]
        operands += [operands[0].new_empty_strided(*form) for form in self._new]
        slicing = self.slices.next()
        workspace = _workspace(4 * self._room * slicing.samples * slicing.lanes)
        addresses = self._addresses(*[operand.data_ptr() for operand in operands])
        start, count = perf_counter(), len(self._kernels)
        if self._kernels[0].functions.run_chain(
            self._links, addresses, workspace.data_ptr(), count, self._batch, self._room, *slicing
        ):
            raise MemoryError("there is no room for a padded copy")
        self.slices.took(slicing, perf_counter() - start)
        for slot, place, form in self._views:
            tensors[slot] = operands[place] if form is None else operands[place].as_strided(*form)
        return True


def with_chains(steps: Sequence[RecordedStep], forms: Sequence[Any], results: Sequence[int]) -> list[Any]:
    """The steps, with a chain in place of each run that compiled kernels can do."""
    last_reads = {slot: turn for turn, step in enumerate(steps) for slot in step.reads}
    last_reads |= dict.fromkeys(results, len(steps))
    chained: list[Any] = []
    start = 0
    while start < len(steps):
        stop = _end_of_chain(steps, start, forms, last_reads)
        needed = {slot for step in steps[start:stop] for slot in step.writes if last_reads.get(slot, 0) >= stop}
        chained.append(KernelChain(steps[start:stop], forms, needed) if stop > start else steps[start])
        start = max(stop, start + 1)
    return chained


def _end_of_chain(
    steps: Sequence[RecordedStep], start: int, forms: Sequence[Any], last_reads: Mapping[int, int]
) -> int:
    """Deeper layers have smaller images and more weights, and suit larger slices. So a batch's chain also ends once its
    images have changed size, at the next place where little data has to cross.
    """
    if (first := steps[start].kernel) is None:
        return start
    made: set[int] = set()
    live: set[int] = set()
    has_resized = False
    for turn in range(start, len(steps)):
        step, kernel = steps[turn], steps[turn].kernel
        is_same_batch = kernel.batch == first.batch if kernel else step.shares_memory
        if not is_same_batch or (step.shares_memory and step.reads[0] not in made):
            return turn
        crossing = [math.prod(forms[slot][0]) for slot in live]
        live = {slot for slot in (*live, *step.writes) if last_reads.get(slot, 0) > turn}
        is_narrowest = len(crossing) == 1 and crossing[0] < sum(math.prod(forms[slot][0]) for slot in live)
        if has_resized and is_narrowest and kernel and kernel.pixels > 1 and not step.shares_memory:
            return turn
        made.update(step.writes)
        has_resized = has_resized or bool(kernel and first.batch > 1 and kernel.pixels not in (1, first.pixels))
    return len(steps)


def _buffers_of(steps: Sequence[RecordedStep]) -> dict[int, int]:
    buffers: dict[int, int] = {}
    for step in steps:
        buffers[step.writes[0]] = buffers[step.reads[0]] if step.shares_memory else step.writes[0]
    return buffers


def _lifetimes(steps: Sequence[RecordedStep], buffers: Mapping[int, int]) -> Iterator[tuple[int, int, int]]:
    """Each buffer in the order of their making, with the first and the last turn that uses it."""
    ends = {buffers.get(slot): turn for turn, step in enumerate(steps) for slot in (*step.reads, *step.writes)}
    return ((step.writes[0], turn, ends[step.writes[0]]) for turn, step in enumerate(steps) if not step.shares_memory)


def _packed_buffers(
    lifetimes: Iterator[tuple[int, int, int]], sizes: Mapping[int, int], outside: set[int]
) -> tuple[dict[int, int], int]:
    """The lowest free offset for each buffer, and the floats that all take. Both are for one sample."""
    offsets, room = {}, 0
    taken: list[tuple[int, int, int]] = []
    for buffer, first, last in lifetimes:
        if buffer not in outside:
            size = -(-sizes[buffer] // 16) * 16  # whole lines of the cache
            taken = sorted(stretch for stretch in taken if stretch[2] >= first)
            gaps = itertools.pairwise([(0, 0, 0), *taken, (math.inf, 0, 0)])
            offset = offsets[buffer] = next(below[1] for below, above in gaps if below[1] + size <= above[0])
            taken.append((offset, offset + size, last))
            room = max(room, offset + size)
    return offsets, room


def _workspace(size: int) -> torch.Tensor:
    """Each thread keeps one for all chains."""
    workspace: torch.Tensor | None = getattr(_WORKSPACES, "kept", None)
    if workspace is None or workspace.numel() < size:
        workspace = torch.empty(size, dtype=torch.uint8, device="cpu")
        if size <= MOST_WORKSPACE_BYTES:
            _WORKSPACES.kept = workspace
    return workspace
