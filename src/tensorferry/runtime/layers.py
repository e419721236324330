"""Small changes to torch's layers, where the original model trains differently."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def freeze(module: nn.Module, names: Sequence[str]) -> None:
    """Turn parameters that the original model does not train into buffers."""
    for name in names:
        weight = getattr(module, name)
        delattr(module, name)
        module.register_buffer(name, weight.detach())


def keep_in_eval(module: Any) -> None:
    """The original model uses this norm's moving statistics in training too."""
    module.stays_in_eval = True
    module.eval()


def track_biased_variance(module: nn.Module) -> None:
    """Average the batch variance without Bessel's correction, as TensorFlow's unfused batch norm does."""
    module.register_forward_hook(_remove_bessel_correction)


def _remove_bessel_correction(norm: Any, args: tuple[Tensor, ...], result: Tensor) -> None:
    if norm.training and norm.momentum and norm.running_var is not None:
        x = args[0].detach()
        variance = x.to(norm.running_var.dtype).var((0, *range(2, x.dim())), correction=0)
        # Through .data, as autograd saved this buffer, although training does not use its value.
        norm.running_var.data.sub_(variance * (norm.momentum / (x.numel() // x.shape[1] - 1)))


class SharedDropout(nn.Dropout):
    """Dropout that draws once for all positions along `dims`."""

    def __init__(self, p: float, dims: Sequence[int]) -> None:
        super().__init__(p)
        self.dims = tuple(dims)

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        shape = [1 if dim in self.dims else size for dim, size in enumerate(input.shape)]
        return input * super().forward(input.new_ones(shape))


def dropout(x: Tensor, p: float, dims: Sequence[int] = ()) -> Tensor:
    """Marks where training drops out, until a pass puts a layer there."""
    return torch.clone(x)


def active_rate(layer: nn.Dropout) -> float:
    return layer.p if layer.training else 0.0


def dropout_with_mask(x: Tensor, p: float, training: bool) -> tuple[Tensor, Tensor]:
    """Dropout that the model itself switches on, whatever mode the module is in."""
    if not training or p == 0:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand(x.shape, device=x.device) >= p
    return x * kept / (1 - p), kept
