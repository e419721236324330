"""Batch norms that train, or stay fixed, as the original model's did."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from tensorferry.runtime.common.channels_last_norm import SummedInRuns, can_sum_in_runs
from tensorferry.runtime.common.layers import channel_by_channel, guard_gradient

_MOST_ROWS = 1024  # that torch sums well enough


class FixedBatchNorm(_NormBase):
    """Stays in eval mode, and so keeps its statistics, until `free_statistics()`.

    It is none of torch's batch norms, since `convert_sync_batchnorm` would put one that trains in its place.
    """

    def __init__(self, *args: Any, dims: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self.dims = dims
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, input: Tensor) -> Tensor:
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)

    def free_statistics(self, norm_momentum: float | None = None) -> None:
        """Become torch's own batch norm, which follows the next `train()`. The momentum is as Keras counts it."""
        if norm_momentum is not None:
            if not 0 <= norm_momentum < 1:
                raise ValueError(f"norm_momentum is a Keras momentum from 0 to below 1, not {norm_momentum!r}")
            self.momentum = round(1 - norm_momentum, 7)
        if self.momentum is None:
            raise ValueError("the original does not record this norm's momentum: give one, as in norm_momentum=0.99")
        self.__class__ = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[self.dims - 1]  # type: ignore[assignment]


class NeutralParameter(nn.Parameter):
    """The ones or zeros in place of a scale or an offset that the original norm lacks. Nothing unfreezes them."""

    requires_grad = property(lambda self: False, lambda self, value: None)

    def requires_grad_(self, mode: bool = True) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self), (self.data, False)


def keep_neutral(norm: nn.Module, name: str) -> None:
    """A buffer would be simpler, but `convert_sync_batchnorm` takes only parameters."""
    setattr(norm, name, NeutralParameter(getattr(norm, name).detach(), requires_grad=False))
    norm.neutral_name = name  # type: ignore[assignment]
    norm.register_load_state_dict_post_hook(_stay_neutral)  # type: ignore[no-untyped-call]


def _stay_neutral(norm: Any, keys: Any) -> None:
    if not isinstance(loaded := getattr(norm, norm.neutral_name), NeutralParameter):
        setattr(norm, norm.neutral_name, NeutralParameter(loaded.detach(), requires_grad=False))


def mend_batch_statistics(model: nn.Module) -> None:
    """Let each batch norm of the model train on channels-last memory, and on a batch of one."""
    for norm in model.modules():
        if isinstance(norm, FixedBatchNorm | nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            norm.register_forward_pre_hook(_prepare_batch)
            norm.register_forward_hook(_restore_batch)


def _prepare_batch(norm: Any, args: tuple[Tensor, ...]) -> Tensor | None:
    if not args or args[0].dim() < 2:
        return None
    x = args[0]
    count, channels = x.shape[:2]
    if not norm.training:
        # The backward pass also misreads a lone channels-last sample, depending on the stride of its first axis.
        return channel_by_channel(x) if torch.is_grad_enabled() and count == 1 else None
    # For a backward hook, torch makes a new input, which would lack the mark.
    if can_sum_in_runs(x) and not (norm._get_backward_hooks()[0] or norm._get_backward_pre_hooks()):
        return x.as_subclass(SummedInRuns)
    if x.numel() != count * channels or (count != 1 and count <= _MOST_ROWS):
        return channel_by_channel(x)
    # Rows are channels-last too, so they become the positions of one sample. torch refuses a single row, but two of it
    # have the same mean, and no variance either.
    rows = x.reshape(count, channels).expand(max(count, 2), -1)
    sample: Any = channel_by_channel(rows.T.reshape(1, channels, -1, *[1] * (x.dim() - 3)))
    sample.shape_as_rows = x.shape
    return sample  # type: ignore[no-any-return]


def _restore_batch(norm: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> Tensor:
    if args and isinstance(args[0], SummedInRuns):
        return result
    result = guard_gradient(result)
    shape = getattr(args[0], "shape_as_rows", None) if norm.training and args else None
    return result if shape is None else result.reshape(shape[1], -1).T[: shape[0]].reshape(shape).contiguous()


def track_biased_variance(norm: nn.Module) -> None:
    """Average the batch variance without Bessel's correction, as TensorFlow's unfused batch norm does."""
    norm.register_forward_hook(_remove_bessel_correction)


def _remove_bessel_correction(norm: Any, args: tuple[Tensor, ...], result: Tensor) -> None:
    if norm.training and norm.momentum and norm.running_var is not None:
        x = args[0].detach()
        if isinstance(args[0], SummedInRuns):
            variance = args[0].batch_variance
        else:
            variance = x.to(norm.running_var.dtype).var((0, *range(2, x.dim())), correction=0)
        # Through .data, as autograd saved this buffer, although training does not use its value.
        norm.running_var.data.sub_(variance * (norm.momentum / (x.numel() // x.shape[1] - 1)))


def refuse_batch_statistics(norm: nn.Module) -> None:
    """It is not known how the original trained this norm, so it runs in eval mode only."""
    norm.register_forward_pre_hook(_refuse_training_mode)


def _refuse_training_mode(norm: nn.Module, args: Any) -> None:
    if norm.training:
        raise RuntimeError(
            "this batch norm is in training mode, but cannot train as the original did. Call eval(), or convert the "
            "model again with --norm-momentum (norm_momentum=)."
        )


def normalize_in_mode(norm: nn.Module, x: Tensor, training: bool) -> Tensor:
    """The original calls the norm with this `training`, whatever mode the model is in."""
    before = norm.training
    try:
        result: Tensor = norm.train(training)(x)
    finally:
        norm.train(before)
    return result
