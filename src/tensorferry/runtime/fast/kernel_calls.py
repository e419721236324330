"""The one way in which a model calls a fast kernel, so that a recorder sees each call."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from tensorferry.runtime.fast.layer_work import Kernel

ACTIVE_RECORDER: ContextVar[Any] = ContextVar("recorder", default=None)

KernelChoice = Callable[[Tensor, Tensor | None], Kernel | None]


def run_fast_kernel(choose: KernelChoice, x: Tensor, residual: Tensor | None = None) -> Tensor | None:
    """None if no kernel is chosen, which leaves the work to torch's ordinary functions."""
    if torch.compiler.is_compiling():
        return None
    if recorder := ACTIVE_RECORDER.get():
        result: Tensor | None = recorder.run_kernel(choose, x, residual)
        return result
    kernel = choose(x, residual)
    return kernel(x, residual) if kernel else None
