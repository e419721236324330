"""Faster forms of TFLite's integer layers and arithmetic. They give the same integers."""

from typing import Any

import torch
from torch import Tensor

from tensorferry.runtime.common.arithmetic import round_half_away
from tensorferry.runtime.cpu.observers import is_plain_memory, is_unobserved
from tensorferry.runtime.fast.compiled_kernels import CompiledKernel, compiled_kernel
from tensorferry.runtime.fast.fast_layers import PreparedLayer
from tensorferry.runtime.fast.kernel_calls import run_fast_kernel
from tensorferry.runtime.fast.layer_work import Kernel, LayerWork, Window, window_over
from tensorferry.runtime.fast.watched_weights import WatchedWeights
from tensorferry.runtime.tflite.fixed_point import fixed_multiplier
from tensorferry.runtime.tflite.quantized_layers import QuantizedConv2d, QuantizedLayer, QuantizedLinear

EIGHT_BITS = (torch.int8, torch.uint8)


class PackedQuantizedLayer(PreparedLayer, QuantizedLayer):
    """Sums in 32 bits, in a compiled kernel."""

    def forward(self, x: Tensor) -> Tensor:
        result = run_fast_kernel(self.choose_kernel, x)
        return super().forward(x) if result is None else result

    def choose_kernel(self, x: Tensor, residual: Tensor | None) -> Kernel | None:
        if not (is_unobserved() and any(is_plain_memory(x, dtype) for dtype in EIGHT_BITS)):
            return None
        weights = (self.weight, self.weight_scale, self.weight_zero_point, self.bias, self.scales, self.zero_points)
        kernel, zero_points = self.ready_kernel(weights, x, None), self.zero_points
        return (lambda x, _: kernel(x.int().sub_(zero_points[0]), None)) if kernel else None

    def sums(self, watched: WatchedWeights, x: Tensor, window: Window | None, groups: int) -> CompiledKernel | None:
        weight = self.weight.int() - self.weight_zero_point.int()
        work = LayerWork(weight, None, None, window, groups, tuple(x.shape), watched.packed)
        if not work.fits() or self.bias.shape != weight.shape[:1] or self.wide or self.result_dtype not in EIGHT_BITS:
            return None
        largest = weight.abs().flatten(1).sum(1).max() * (255 + self.zero_points[0].abs())
        return compiled_kernel(work) if largest < 2**31 else None


class PackedQuantizedLinear(PackedQuantizedLayer, QuantizedLinear):
    def prepare(self, watched: WatchedWeights, x: Tensor, residual: Tensor | None) -> Kernel | None:
        if (sums := self.sums(watched, x, None, 1)) is None:
            return None
        bias, factors, dtype = self.bias.clone(), self.factors(), self.result_dtype
        zero_point, (low, high) = int(self.zero_points[1]), _stored_range(self)
        return lambda x, _: (round_half_away((sums(x, None) + bias) * factors) + zero_point).clamp(low, high).to(dtype)


class PackedQuantizedConv2d(PackedQuantizedLayer, QuantizedConv2d):
    def prepare(self, watched: WatchedWeights, x: Tensor, residual: Tensor | None) -> Kernel | None:
        if x.dim() != 4:
            return None
        window = window_over(x.shape, self.weight.shape[2:], self.stride, self.dilation, self.padding)
        if (sums := self.sums(watched, x, window, self.groups)) is None:
            return None
        multiplier, shift = fixed_multiplier(self.image_factors())
        columns: list[Any] = [self.bias, shift.clamp(0, 63), multiplier, (-shift).clamp(min=0), self.zero_points[1]]
        columns += _stored_range(self)
        scalings = torch.stack([self.bias.new_zeros(len(self.bias), dtype=torch.int64) + each for each in columns], 1)
        dtype = self.result_dtype
        return lambda x, _: sums.rescaled(x, scalings, dtype)


def _stored_range(layer: QuantizedLayer) -> list[int]:
    ends: list[int] = layer.stored(torch.tensor([-(2**40), 2**40], device="cpu")).tolist()
    return ends


def look_up_bytes(table: Tensor, x: Tensor, y: Tensor | None = None) -> Tensor:
    """An elementwise function of one or two tensors of 8 bits, from its results for all bytes or pairs of bytes."""
    place = x.int() & 255
    return table[place if y is None else (place << 8) + (y.int() & 255)]
