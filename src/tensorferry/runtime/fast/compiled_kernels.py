"""Pack weights and describe layers as the C kernels read them."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorferry.runtime.fast.kernel_library import KernelLibrary, kernel_library
from tensorferry.runtime.fast.layer_work import FUSED_ACTIVATIONS, Kernel, LayerWork, Window

_KERNEL_KINDS = ("dense", "depthwise", "maximum", "mean", "sum", "gate")
_MOST_TAPS = 4096  # Their list is on a thread's stack.


class CompiledKernel:
    """Its input must have exactly this shape and the library's dtype, and be on the CPU."""

    def __init__(
        self,
        library: KernelLibrary,
        kind: str,
        shape: Sequence[int],
        result: Sequence[int],
        window: Window | None,
        activation: str | None = None,
        packed: Sequence[Tensor] = (),
    ) -> None:
        sizes: tuple[int, ...]
        if window is None:
            self.layout, count = torch.contiguous_format, math.prod(shape[1:-1])
            sizes = (shape[0] if len(shape) > 1 else 1, 1, count, shape[-1], 1, count, result[-1])
            self.strides = [math.prod(result[axis + 1 :]) for axis in range(len(result))]
        else:
            self.layout, (_, outputs, rows, columns) = torch.channels_last, result
            sizes = (shape[0], *shape[2:], shape[1], rows, columns, outputs)
            self.strides = [rows * columns * outputs, 1, columns * outputs, outputs]
        kernel, stride, dilation, (vertical, horizontal) = window or Window()
        choices = (_KERNEL_KINDS.index(kind), list(FUSED_ACTIVATIONS).index(activation))
        addresses = [tensor.data_ptr() for tensor in packed] or (0, 0)
        fields = (*choices, *sizes, *kernel, *stride, *dilation, *vertical, *horizontal, *addresses, library.parallel)
        self.layer = (ctypes.c_uint64 * len(fields))(*fields)
        self.functions, self.result, self.packed = library.functions, result, packed
        self.batch, self.pixels = sizes[0], sizes[4] * sizes[5]

    def in_layout(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        residual = None if residual is None else residual.contiguous(memory_format=self.layout)
        return x.contiguous(memory_format=self.layout), residual

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        (x, residual), y = self.in_layout(x, residual), x.new_empty_strided(self.result, self.strides)
        added = None if residual is None else residual.data_ptr()
        if self.functions.run(self.layer, x.data_ptr(), added, y.data_ptr(), torch.get_num_threads()):
            raise MemoryError(f"there is no room for a padded copy of shape {tuple(x.shape)}")
        return y

    def rescaled(self, x: Tensor, scalings: Tensor, dtype: torch.dtype) -> Tensor:
        """Integer sums as results of 8 bits. `scalings` has a row of the C source's `Scaling` for each output."""
        sums, y = self(x, None), x.new_empty_strided(self.result, self.strides, dtype=dtype)
        self.functions.rescale(self.layer, scalings.data_ptr(), sums.data_ptr(), y.data_ptr(), torch.get_num_threads())
        return y


def compiled_kernel(work: LayerWork) -> CompiledKernel | None:
    weight, bias, activation, window, groups, shape, _ = work
    if (library := kernel_library(weight.dtype)) is None:
        return None
    outputs = len(weight)
    if groups == 1:
        kind, pack = "dense", _panels
    elif groups == outputs == shape[1] and window and _suits_channel_kernel(library, outputs, window):
        kind, pack = "depthwise", _taps
    else:
        return None
    packed = work.once("compiled", lambda: pack(weight, weight.new_zeros(outputs) if bias is None else bias, library))
    return CompiledKernel(library, kind, shape, work.result_shape(), window, activation, packed) if packed else None


def max_pool_kernel(shape: Sequence[int], window: Window) -> Kernel | None:
    library = kernel_library(torch.float32)
    if library is None or not window.fits(shape) or not _suits_channel_kernel(library, shape[1], window):
        return None
    return CompiledKernel(library, "maximum", shape, (*shape[:2], *window.positions(shape[2:])), window)


@lru_cache(256)
def mean_kernel(shape: Sequence[int]) -> Kernel | None:
    library = kernel_library(torch.float32)
    if library is None or not Window().fits(shape) or not _suits_channel_kernel(library, shape[1], Window()):
        return None
    return CompiledKernel(library, "mean", shape, (*shape[:2], 1, 1), Window())


def _suits_channel_kernel(library: KernelLibrary, channels: int, window: Window) -> bool:
    return channels >= library.lanes and math.prod(window.kernel) <= _MOST_TAPS


def _panels(weight: Tensor, bias: Tensor, library: KernelLibrary) -> Any:
    spare = -len(weight) % library.panel
    rows = F.pad(weight.movedim(1, -1).flatten(1), (0, 0, 0, spare))
    return torch.unflatten(rows, 0, (-1, library.panel)).mT.contiguous(), F.pad(bias, (0, spare)).contiguous()


def _taps(weight: Tensor, bias: Tensor, library: KernelLibrary) -> Any:
    # The kernel leaves the padding out, but zero times infinity is NaN.
    if not weight.isfinite().all():
        return None
    return weight.flatten(1).mT.clone().contiguous(), bias.clone().contiguous()
