"""Batch norm in training, on channels-last memory on a CPU, without a copy and without rough sums.

torch's kernel adds up all rows, which are the pixels, one by one in float32. A C routine takes its place. Where that
cannot run, torch's kernel adds up only short runs of rows, as if each run were further channels.
"""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorferry.runtime.common.guarded_kernels import is_readable
from tensorferry.runtime.common.layers import channel_by_channel
from tensorferry.runtime.cpu.compiled_norm import compiled_norm, compiled_norm_gradients

_RUN_LENGTHS = range(256, 7, -1)  # Longer runs round too much, and shorter ones are slower than a copy.
_SUMS = (False, True, True)  # the gradients of the scale and the offset, but not of the input


class SummedInRuns(Tensor):
    """Marks the input of one of torch's batch norms. For every other function it is a plain tensor."""

    batch_variance: Tensor  # the biased one, once the norm has run

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            is_training_norm = func is F.batch_norm and kwargs["training"]
            return (_normalize_marked if is_training_norm else func)(*args, **(kwargs or {}))


def can_sum_in_runs(x: Tensor) -> bool:
    if not is_readable(x) or torch.autograd.forward_ad._current_level >= 0:
        return False
    is_channels_last = x.numel() > 0 and x.shape[1] > 1 and x.movedim(1, -1).is_contiguous()
    return x.is_cpu and x.dtype == torch.float32 and is_channels_last and _run_length(x.numel() // x.shape[1]) > 0


@lru_cache(256)
def _run_length(rows: int) -> int:
    return next((length for length in _RUN_LENGTHS if rows % length == 0), 0)


def _normalize_marked(
    x: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Tensor:
    with torch.no_grad():
        given = x.detach(), (weight, bias, running_mean, running_var), momentum, eps
        result, found = compiled_norm(*given) or _norm_in_runs(*given)
    x.batch_variance = found[2]
    return _Normalized.apply(x, weight, bias, (result, found, eps))  # type: ignore[no-untyped-call, no-any-return]


def _norm_in_runs(x: Tensor, vectors: tuple[Any, ...], momentum: float, eps: float) -> tuple[Tensor, Tensor]:
    """As `compiled_norm`."""
    (weight, bias, running_mean, running_var), channels, runs = vectors, x.shape[1], _runs_of(x)
    # A gradient is far more sensitive to the mean than to the variance, and `mean` sums in a cascade.
    means = runs.mean(0).view(-1, channels)
    variances = torch.batch_norm_update_stats(runs, None, None, 0)[1].view(-1, channels)
    mean = means.mean(0)
    variance = variances.addcmul_(means.sub_(mean), means).mean(0)
    if running_mean is not None:
        # Through .data, since torch's kernel does not count this as a change either.
        count = x.numel() // channels
        running_mean.data.mul_(1 - momentum).add_(mean, alpha=momentum)
        running_var.data.mul_(1 - momentum).add_(variance, alpha=momentum * count / (count - 1))
    scale = variance.add(eps).rsqrt_()
    return _scaled(x, mean, scale if weight is None else scale * weight, bias), torch.stack([mean, scale, variance])


def _gradients_in_runs(gradient: Tensor, x: Tensor, weight: Any, found: Tensor) -> tuple[Tensor, ...]:
    """As `compiled_norm_gradients`."""
    (mean, scale, _), runs, channels = found, _runs_of(x), x.shape[1]
    means = mean.expand(runs.shape[1] // channels, -1).flatten()
    kernel = torch.ops.aten.native_batch_norm_backward.default
    by_run = kernel(_runs_of(gradient), runs, None, None, None, means, torch.ones_like(means), True, 0, _SUMS)
    products, sums = by_run[1].view(-1, channels).sum(0).mul_(scale), by_run[2].view(-1, channels).sum(0)
    factor = scale if weight is None else scale * weight
    share = factor * (-channels / x.numel())
    result = _scaled(x, mean, (products * share).mul_(scale), sums * share)
    return result.addcmul_(gradient, factor.view(-1, *[1] * (x.dim() - 2))), products, sums


def _runs_of(x: Tensor) -> Tensor:
    """Each column is a run of one channel. `x` is channels-last."""
    length = _run_length(x.numel() // x.shape[1])
    return x.as_strided((length, x.numel() // length), (x.numel() // length, 1))


def _scaled(x: Tensor, mean: Tensor, factor: Tensor, offset: Tensor | None) -> Tensor:
    """(x - mean) * factor + offset, in the arithmetic of torch's batch norm, which takes twice as long."""
    offset = (mean * factor).neg_() if offset is None else offset.addcmul(mean, factor, value=-1)
    shape = (-1, *[1] * (x.dim() - 2))
    return offset.view(shape).addcmul(x, factor.view(shape))


class _Normalized(torch.autograd.Function):
    """Gives a norm's finished result its gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, finished: tuple[Tensor, Tensor, float]) -> Tensor:
        result, found, ctx.eps = finished
        ctx.save_for_backward(x, weight, found)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight, found = ctx.saved_tensors
        x, needs = x.as_subclass(Tensor), ctx.needs_input_grad
        # Only torch's own has second derivatives, and takes a batch of gradients.
        if torch.is_grad_enabled() or not (is_readable(gradient) and torch._C._has_storage(gradient)):
            kernel, (mean, scale, _) = torch.ops.aten.native_batch_norm_backward.default, found
            gradient, x = channel_by_channel(gradient), channel_by_channel(x)
            return *kernel(gradient, x, weight, None, None, mean, scale, True, ctx.eps, [True, *needs[1:3]]), None
        given = _channels_last(gradient), _channels_last(x), weight, found
        of_x, of_weight, of_bias = compiled_norm_gradients(*given, needs[0]) or _gradients_in_runs(*given)
        return of_x, of_weight if needs[1] else None, of_bias if needs[2] else None, None


def _channels_last(x: Tensor) -> Tensor:
    is_so = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return x if is_so else x.movedim(1, -1).contiguous().movedim(-1, 1)
