"""Find the fastest kernel for a layer's work, by running them in turn."""

import contextlib
import math
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from tensorferry.runtime.cpu.compiler import showing_progress
from tensorferry.runtime.fast.kernels import KERNELS
from tensorferry.runtime.fast.layer_work import LayerWork

# A kernel has to beat the best time of those before it by this much, and twice, so that noise seldom decides.
_CLEARLY_FASTER = 0.9
_LEAST_ROUNDS = 3
_MOST_ROUNDS = 6
_ENOUGH_SECONDS = 0.02
_ENOUGH_PRODUCTS = 1 << 28
# Layers of one size are timed once: the kernel and the seconds that finding it took.
_FASTEST: dict[Any, tuple[str, float]] = {}


def size_class(work: LayerWork) -> str:
    """Inputs share a choice if their results have as many pixels or rows, within a factor of two."""
    return str(1 << (math.prod(work.result_shape()) // len(work.weight) - 1).bit_length())


def fastest_kernel(work: LayerWork, x: Tensor, residual: Tensor | None) -> str:
    window = work.window and work.window[:3]
    key = (work.weight.shape, work.activation, window, work.groups, size_class(work), torch.get_num_threads())
    if key not in _FASTEST:
        is_long = sum(seconds for _, seconds in _FASTEST.values()) > 1
        text = f"Timing the model's kernels: {len(_FASTEST)} kinds of layer so far..."
        start = perf_counter()
        with showing_progress(text) if is_long else contextlib.nullcontext():
            name = _race(*_sample(work, x, residual))
        _FASTEST[key] = name, perf_counter() - start
    return _FASTEST[key][0]


def _sample(work: LayerWork, x: Tensor, residual: Tensor | None) -> tuple[LayerWork, Tensor, Tensor | None]:
    """A part of a large batch tells as much as all of it."""
    products = math.prod(work.result_shape()) * work.weight[0].numel()
    kept = slice(max(len(x) * _ENOUGH_PRODUCTS // products, 1) if x.dim() > 1 else None)
    return work._replace(shape=tuple(x[kept].shape)), x[kept], None if residual is None else residual[kept]


def _race(work: LayerWork, x: Tensor, residual: Tensor | None) -> str:
    kernels = {name: kernel for name, prepare in KERNELS.items() if (kernel := prepare(work))}
    seconds: dict[str, list[float]] = {name: [] for name in kernels}
    deadline = perf_counter() + _ENOUGH_SECONDS
    for turn in range(_MOST_ROUNDS):
        if turn >= _LEAST_ROUNDS and perf_counter() > deadline:
            break
        for name, kernel in kernels.items():
            start = perf_counter()
            kernel(x, residual)
            seconds[name].append(perf_counter() - start)
    best = next(iter(kernels))
    for name in kernels:
        best = name if sorted(seconds[name])[1] < _CLEARLY_FASTER * min(seconds[best]) else best
    return best
