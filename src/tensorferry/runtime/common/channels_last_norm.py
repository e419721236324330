"""Batch norm in training, on channels-last memory on a CPU, without a copy and without rough sums.

torch's kernel adds up all rows, which are the pixels, one by one in float32. Here it adds up only short runs of them,
as if each run were further channels, and the results of the runs are then combined.
"""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorferry.runtime.common.guarded_kernels import is_readable
from tensorferry.runtime.common.layers import channel_by_channel

_RUN_LENGTHS = range(256, 7, -1)  # Longer runs round too much, and shorter ones are slower than a copy.
_SUMS = (False, True, True)  # the gradients of the scale and the offset, but not of the input


class SummedInRuns(Tensor):
    """Marks the input of one of torch's batch norms. For every other function it is a plain tensor."""

    batch_variance: Tensor  # the biased one, once the norm has run

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            is_training_norm = func is F.batch_norm and kwargs["training"]
            return (_normalize_in_runs if is_training_norm else func)(*args, **(kwargs or {}))


def can_sum_in_runs(x: Tensor) -> bool:
    if not is_readable(x) or torch.autograd.forward_ad._current_level >= 0:
        return False
    is_channels_last = x.numel() > 0 and x.shape[1] > 1 and x.movedim(1, -1).is_contiguous()
    return x.is_cpu and x.dtype == torch.float32 and is_channels_last and _run_length(x.numel() // x.shape[1]) > 0


@lru_cache(256)
def _run_length(rows: int) -> int:
    return next((length for length in _RUN_LENGTHS if rows % length == 0), 0)


def _normalize_in_runs(
    x: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Tensor:
    channels, runs = x.shape[1], _runs_of(x.detach())
    # A gradient is far more sensitive to the mean than to the variance, and `mean` sums in a cascade.
    means = runs.mean(0).view(-1, channels)
    variances = torch.batch_norm_update_stats(runs, None, None, 0)[1].view(-1, channels)
    mean = means.mean(0)
    x.batch_variance = variance = variances.addcmul_(means.sub_(mean), means).mean(0)
    if running_mean is not None:
        # Through .data, since torch's kernel does not count this as a change either.
        count = x.numel() // channels
        running_mean.data.mul_(1 - momentum).add_(mean, alpha=momentum)
        running_var.data.mul_(1 - momentum).add_(variance, alpha=momentum * count / (count - 1))
    result: Tensor = _Normalize.apply(x, weight, bias, mean, variance.add(eps).rsqrt_(), eps)  # type: ignore[no-untyped-call]
    return result


def _runs_of(x: Tensor) -> Tensor:
    """Each column is a run of one channel. `x` is channels-last."""
    length = _run_length(x.numel() // x.shape[1])
    return x.as_strided((length, x.numel() // length), (x.numel() // length, 1))


def _scaled(x: Tensor, mean: Tensor, factor: Tensor, offset: Tensor | None) -> Tensor:
    """(x - mean) * factor + offset, in the arithmetic of torch's batch norm, which takes twice as long."""
    offset = (mean * factor).neg_() if offset is None else offset.addcmul(mean, factor, value=-1)
    shape = (-1, *[1] * (x.dim() - 2))
    return offset.view(shape).addcmul(x, factor.view(shape))


class _Normalize(torch.autograd.Function):
    """`mean` is that of `x`, and `scale` is the inverse of its deviation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, scale: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, mean, scale)
        ctx.eps = eps
        return _scaled(x, mean, scale if weight is None else scale * weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight, mean, scale = ctx.saved_tensors
        x = x.as_subclass(Tensor)
        kernel, needs, eps = torch.ops.aten.native_batch_norm_backward.default, ctx.needs_input_grad, ctx.eps
        if torch.is_grad_enabled() or not is_readable(gradient):  # Only torch's own has second derivatives.
            gradient, x = channel_by_channel(gradient), channel_by_channel(x)
            found = kernel(gradient, x, weight, None, None, mean, scale, True, eps, [True, *needs[1:3]])
            return *found, None, None, None
        if gradient.stride() != x.stride():
            gradient = gradient.movedim(1, -1).contiguous().movedim(-1, 1)
        runs, channels = _runs_of(x), len(mean)
        means = mean.expand(runs.shape[1] // channels, -1).flatten()
        by_run = kernel(_runs_of(gradient), runs, None, None, None, means, torch.ones_like(means), True, eps, _SUMS)
        products, sums = by_run[1].view(-1, channels).sum(0).mul_(scale), by_run[2].view(-1, channels).sum(0)
        factor = scale if weight is None else scale * weight
        share = factor * (-channels / x.numel())
        result = _scaled(x, mean, (products * share).mul_(scale), sums * share)
        result.addcmul_(gradient, factor.view(-1, *[1] * (x.dim() - 2)))
        return result, products if needs[1] else None, sums if needs[2] else None, None, None, None
