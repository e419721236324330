"""Whether other arithmetic may stand in for torch's ordinary functions."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def is_untransformed() -> bool:
    """Whether torch's calls run at once, and as they are."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.is_autocast_enabled("cpu")
    )


def is_unobserved() -> bool:
    """Whether nothing traces, watches or transforms torch's calls. It would not see the work of a C routine."""
    return is_untransformed() and not torch._C._len_torch_dispatch_stack()


def is_cpu_tensor(x: Any, dtype: torch.dtype) -> bool:
    return (
        type(x) is Tensor
        and x.dtype is dtype
        and x.is_cpu
        and x.layout is torch.strided
        and torch._C._has_storage(x)  # A batch of gradients has none.
        and not (x.is_nested or x.is_neg())
    )


def is_eager_cpu_floats(x: Any) -> bool:
    return is_untransformed() and is_cpu_tensor(x, torch.float32)


def is_eager_cpu_weight(weight: Any) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and is_eager_cpu_floats(weight.detach())


def is_plain_memory(x: Any, dtype: torch.dtype = torch.float32) -> bool:
    """Whether the CPU's memory holds its numbers, and no gradient has to pass through."""
    return is_cpu_tensor(x, dtype) and not (x.requires_grad and torch.is_grad_enabled())
