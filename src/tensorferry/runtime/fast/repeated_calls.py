"""Tell cheaply that a layer's call is like the one before, so that it can go straight to its kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tensorferry.runtime.fast.layer_work import Kernel

# What torch's compiler checks with. It is private, and without it each call takes the slower checks.
TENSOR_GUARDS: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
# A guard takes only tensors, and none of them twice.
_NO_RESIDUAL = torch.empty(0, dtype=torch.bool, device="cpu")
_NO_BIAS = torch.empty(0, dtype=torch.bool, device="cpu")


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """One native guard compares the tensors' types, dtypes, sizes, strides and need for gradients. It also compares
    their dispatch keys, which show the device, the layout, autocast, tracing and every mode and transform.
    """
    check: Callable[..., bool] = TENSOR_GUARDS(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return check


class RepeatedCall:
    def __init__(self, kernel: Kernel, *tensors: Tensor) -> None:
        self.kernel, self._places = kernel, _places_of(*tensors[2:])
        self._are_alike = tensor_guard(tensors)

    def matches(self, x: Tensor, residual: Tensor | None, parameters: Mapping[str, Any]) -> bool:
        weight, bias = parameters.get("weight"), parameters.get("bias", False)
        residual, bias = _NO_RESIDUAL if residual is None else residual, _NO_BIAS if bias is None else bias
        is_alike: bool = self._are_alike(x, residual, weight, bias) and forward_ad._current_level < 0
        return is_alike and _places_of(weight, bias) == self._places


def expect_again(
    kernel: Kernel, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None
) -> RepeatedCall | None:
    """For a call that has passed all other checks. Whether gradients are on must not matter to it."""
    tensors = x, _NO_RESIDUAL if residual is None else residual, weight, _NO_BIAS if bias is None else bias
    is_repeatable = TENSOR_GUARDS and not any(tensor.requires_grad for tensor in tensors)
    return RepeatedCall(kernel, *tensors) if is_repeatable else None


def _places_of(weight: Any, bias: Any) -> tuple[int, ...]:
    """While weights are watched, any write moves them."""
    address = torch._C._data_address  # type: ignore[attr-defined]
    return address(weight), weight.storage_offset(), address(bias), bias.storage_offset()
