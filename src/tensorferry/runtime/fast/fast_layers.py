"""What an optimized model has in place of torch's own layers."""

import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tensorferry.runtime.common.module import ConvertedModule
from tensorferry.runtime.common.padding import Pairs, per_axis
from tensorferry.runtime.common.pooling import max_pool
from tensorferry.runtime.cpu.observers import is_plain_memory, is_unobserved
from tensorferry.runtime.fast.compiled_kernels import max_pool_kernel, mean_kernel
from tensorferry.runtime.fast.kernel_calls import run_fast_kernel
from tensorferry.runtime.fast.kernels import KERNELS, add_and_activate, padded_conv2d
from tensorferry.runtime.fast.layer_work import Kernel, LayerWork, Window, window_over
from tensorferry.runtime.fast.repeated_calls import expect_again
from tensorferry.runtime.fast.timing import fastest_kernel, size_class
from tensorferry.runtime.fast.watched_weights import WatchedWeights, is_private, watch_weights

_PREPARING = threading.RLock()


class PreparedLayer(nn.Module):
    """Keeps a kernel ready for each shape of input, until a weight or a setting changes."""

    _watched: WatchedWeights | None = None

    def prepare(self, watched: WatchedWeights, x: Tensor, residual: Tensor | None) -> Kernel | None:
        """None for what torch's ordinary functions have to do, or to refuse."""
        raise NotImplementedError

    def ready_kernel(self, weights: Sequence[Tensor], x: Tensor, residual: Tensor | None) -> Kernel | None:
        watched, call = self._watched, (x.shape, None if residual is None else residual.shape)
        if watched and watched.are(weights) and (kernel := watched.kernels.get(call)):
            return kernel
        with _PREPARING:
            watched = self._watched
            if not (watched and watched.are(weights)):
                watched = self._watched = watch_weights(weights)
            if watched and call not in watched.kernels:
                watched.keep(call, self.prepare(watched, x, residual))
            return watched.kernels[call] if watched else None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name not in ("_watched", "training"):
            vars(self).pop("_watched", None)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: item for name, item in state.items() if name != "_watched"}


class PackedLayer(PreparedLayer):
    """Gives `activation(layer(input) + residual)`, with the kernel that proved fastest for inputs of that size."""

    weight: Tensor
    bias: Any
    groups = 1
    times_kernels = True

    def __init__(self, *args: Any, activation: str | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.activation = activation
        self.plan: dict[str, str] = {}

    def plain(self, x: Tensor) -> Tensor:
        """The layer's own work, by torch's ordinary function."""
        raise NotImplementedError

    def window(self, x: Tensor) -> Window | None:
        return None

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        result = run_fast_kernel(self.choose_kernel, input, residual)
        return add_and_activate(self.plain(input), residual, self.activation) if result is None else result

    def choose_kernel(self, x: Tensor, residual: Tensor | None) -> Kernel | None:
        watched = self._watched
        if watched and (latest := watched.latest) and latest.matches(x, residual, self._parameters):
            return latest.kernel
        if not (is_unobserved() and is_plain_memory(x) and (residual is None or is_plain_memory(residual))):
            return None
        weight, bias = self.weight, self.bias
        weights = (weight,) if bias is None else (weight, bias)
        trains = torch.is_grad_enabled() and (weight.requires_grad or weights[-1].requires_grad)
        kernel = None if trains else self.ready_kernel(weights, x, residual)
        if kernel and watched and watched is self._watched:
            # A guard costs more to make than it saves once, so sizes that keep changing get none.
            repeats, watched.last_kernel = kernel is watched.last_kernel, kernel
            watched.latest = expect_again(kernel, x, residual, weight, bias) if repeats else None
        return kernel

    def prepare(self, watched: WatchedWeights, x: Tensor, residual: Tensor | None) -> Kernel | None:
        weight, bias, *_ = *watched.weights, None
        if any(each.dtype != torch.float32 for each in watched.weights):
            return None
        work = LayerWork(weight, bias, self.activation, self.window(x), self.groups, tuple(x.shape), watched.packed)
        if not work.fits() or (residual is not None and residual.shape != work.result_shape()):
            return None
        size = size_class(work)
        if size not in self.plan and self.times_kernels and not torch.are_deterministic_algorithms_enabled():
            # The weights that the slower kernels pack are dropped again.
            trial = work._replace(packed=dict(work.packed))
            name = self.plan[size] = fastest_kernel(trial, x, residual)
            work.packed.update({name: trial.packed[name]} if name in trial.packed else {})
        if size in self.plan and (kernel := KERNELS[self.plan[size]](work)):
            return kernel
        if size in self.plan and not self.times_kernels:
            raise RuntimeError(f"the plan's kernel {self.plan[size]!r} cannot run this layer here. Make a new plan")
        self.plan[size], kernel = next((name, found) for name, make in KERNELS.items() if (found := make(work)))
        return kernel

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation}" if self.activation else "")


class PackedLinear(PackedLayer, nn.Linear):
    def plain(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class PackedConv2d(PackedLayer, nn.Conv2d):
    """`uneven` is padding that torch's layer cannot take: "same", or a (before, after) pair for each axis."""

    def __init__(self, *args: Any, uneven: str | Pairs | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.uneven = uneven

    def plain(self, x: Tensor) -> Tensor:
        if self.uneven is None:
            result: Tensor = self._conv_forward(x, self.weight, self.bias)
            return result
        return padded_conv2d(x, self.weight, self.bias, self.window(x), self.groups)

    def window(self, x: Tensor) -> Window:
        even: Any = self.padding
        if isinstance(even, str):
            padding: Any = even if even == "same" else ((0, 0), (0, 0))
        else:
            padding = [(amount, amount) for amount in per_axis(even, 2)]
        return window_over(x.shape, self.weight.shape[2:], self.stride, self.dilation, self.uneven or padding)

    def prepare(self, watched: WatchedWeights, x: Tensor, residual: Tensor | None) -> Kernel | None:
        return super().prepare(watched, x, residual) if x.dim() == 4 and self.padding_mode == "zeros" else None


class OptimizedModule(ConvertedModule):
    """For inference only: its norms are folded into its weights, and it has no dropout."""

    __slots__ = ("_replayer",)  # Copies and pickles take only the other attributes.

    training_refusal = (
        "this model is optimized for inference, and cannot train. Convert it again without --optimize (optimize=True)."
    )

    def adopt(self, weights: Mapping[str, Tensor]) -> Self:
        # glibc keeps twice as much freed memory as the largest block it has seen freed, up to 32 MiB. With less, each
        # call would fault the pages of its activations in again.
        torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
        super().adopt(weights).requires_grad_(False)
        for layer in (layer for layer in self.modules() if isinstance(layer, PreparedLayer)):
            for weight in (*layer.parameters(), *layer.buffers()):
                if not is_private(weight):
                    weight.data = weight.clone()
        return self

    def kernel_plan(self) -> dict[str, dict[str, str]]:
        """The kernel that each layer has chosen for each size of result so far. It can be stored as JSON."""
        return {path: dict(layer.plan) for path, layer in self._packed_layers().items() if layer.plan}

    def fix_kernels(self, plan: Mapping[str, Mapping[str, str]] | None = None) -> Self:
        """Take the kernels of a `kernel_plan()`, and all others by a fixed rule, so that results repeat bit for bit."""
        layers, plan = self._packed_layers(), plan or {}
        unknown = plan.keys() - layers or {name for part in plan.values() for name in part.values()} - KERNELS.keys()
        if unknown:
            raise ValueError(f"this model has no layer or kernel {min(unknown)!r}. Give a plan that it made itself")
        for path, layer in layers.items():
            layer.plan, layer.times_kernels = dict(plan.get(path, {})), False
        return self

    def _packed_layers(self) -> dict[str, PackedLayer]:
        return {path: layer for path, layer in self.named_modules() if isinstance(layer, PackedLayer)}


def fast_max_pool(
    x: Tensor, kernel: int | tuple[int, ...], stride: int | tuple[int, ...], padding: str | Pairs
) -> Tensor:
    """As `max_pool`. Torch's kernel also works out where each maximum lies, which takes far longer."""
    result = run_fast_kernel(lambda x, _: _ready_pool(x.shape, kernel, stride, padding) if _is_pixels(x) else None, x)
    return max_pool(x, kernel, stride, padding) if result is None else result


def mean_of_pixels(x: Tensor, keepdim: bool = False) -> Tensor:
    """As `x.mean((2, 3), keepdim)`."""
    result = run_fast_kernel(lambda x, _: mean_kernel(x.shape) if _is_pixels(x) else None, x)
    return x.mean((2, 3), keepdim) if result is None else result if keepdim else result.flatten(1)


def _is_pixels(x: Tensor) -> bool:
    return is_unobserved() and is_plain_memory(x) and x.is_contiguous(memory_format=torch.channels_last)


@lru_cache(256)
def _ready_pool(shape: Sequence[int], kernel: Any, stride: Any, padding: Any) -> Kernel | None:
    return max_pool_kernel(shape, window_over(shape, kernel, stride, 1, padding))
