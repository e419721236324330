"""Train linear layers through oneDNN where MKL, which torch calls for them, leaves half of each vector unused."""

import contextlib
import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorferry.runtime.cpu.observers import is_eager_cpu_floats, is_eager_cpu_weight

# oneDNN copies the weights in each call, and compiles for each size. That pays only within these bounds.
_LEAST_ONEDNN_ROWS = 128
_LEAST_ONEDNN_WIDTH = 16
_LEAST_ONEDNN_PRODUCTS = 1 << 25
_MOST_ONEDNN_WEIGHTS = 1 << 22


@cache
def is_mkl_held_back() -> bool:
    """MKL uses AVX-512 only on Intel's processors. Timing would show that too, but could differ from run to run."""
    backends: Any = torch.backends
    if backends.mkl.is_available() and backends.mkldnn.is_available() and backends.cpu.get_cpu_capability() == "AVX512":
        with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as description:
            return b"AuthenticAMD" in description.read(200)
    return False


def mark_for_onednn(layer: Any, args: tuple[Any, ...]) -> Tensor | None:
    is_plain = len(args) == 1 and is_eager_cpu_floats(args[0])
    pays = is_plain and _pays_for_onednn(args[0], layer.out_features, layer.in_features)
    return args[0].as_subclass(MultipliedByOnednn) if pays else None


class MultipliedByOnednn(Tensor):
    """Marks the input of a linear layer. For every other function it is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(types) > 1:
            return NotImplemented  # A quantized weight has a product of its own.
        with torch._C.DisableTorchFunctionSubclass():
            return (quickest_linear if func is F.linear else func)(*args, **(kwargs or {}))


def quickest_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Torch sends convolutions to oneDNN. On one thread it does so only with a dilation, which changes nothing here."""
    if not (_suits_onednn(input, weight, bias) and _pays_for_onednn(input, *weight.shape)):
        return F.linear(input, weight, bias)
    pixels = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
    result = F.conv2d(pixels, weight.view(*weight.shape, 1, 1), bias, dilation=(2, 1))
    return result.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1).contiguous()


def _pays_for_onednn(x: Tensor, outputs: int, inputs: int) -> bool:
    rows, weights = math.prod(x.shape[:-1]), inputs * outputs
    is_large = min(inputs, outputs) >= _LEAST_ONEDNN_WIDTH and rows >= _LEAST_ONEDNN_ROWS
    return is_large and weights <= _MOST_ONEDNN_WEIGHTS and rows * weights >= _LEAST_ONEDNN_PRODUCTS


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    # Newer versions of torch can round either kind of product to bfloat16 on request.
    kinds = (getattr(torch.backends.mkldnn, kind, None) for kind in ("conv", "matmul"))
    is_exact = all(getattr(kind, "fp32_precision", None) != "bf16" for kind in kinds)
    fits = weight.shape[1:] == x.shape[-1:] and (bias is None or bias.shape == weight.shape[:1])
    return is_mkl_held_back() and is_exact and is_eager_cpu_weight(weight) and fits
