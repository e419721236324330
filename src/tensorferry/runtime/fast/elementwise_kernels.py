"""Compiled kernels for the arithmetic between layers. Each rounds once, so it gives the same bits as torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensorferry.runtime.cpu.observers import is_plain_memory
from tensorferry.runtime.fast.compiled_kernels import CompiledKernel
from tensorferry.runtime.fast.kernel_library import kernel_library
from tensorferry.runtime.fast.layer_work import Window


def elementwise_kernel(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor
) -> tuple[CompiledKernel, bool] | None:
    """The kernel for a call of torch's, and whether it takes the two tensors the other way round."""
    shape = result.shape
    if not (shape and result.numel() and all(map(is_plain_memory, (*args, result)))):
        return None
    is_image = all(x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last) for x in (*args, result))
    if kwargs.keys() - {"inplace"} or not (is_image or all(x.is_contiguous() for x in (*args, result))):
        return None
    shapes, window = [x.shape for x in args], Window() if is_image else None
    gates = (*shape[:2], 1, 1)
    if name in ("relu", "relu6") and shapes == [shape]:
        kind, activation = "sum", name
    elif name in ("add", "add_") and shapes == [shape, shape]:
        kind, activation = "sum", None
    elif name == "mul" and is_image and shapes in ([shape, gates], [gates, shape]):
        kind, activation = "gate", None
    else:
        return None
    library = kernel_library(torch.float32)  # Not earlier, since this may compile it.
    return (CompiledKernel(library, kind, shape, shape, window, activation), shapes[0] != shape) if library else None
