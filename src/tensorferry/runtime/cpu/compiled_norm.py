"""A batch norm in training, by a C routine. Each function gives None where torch's functions have to do the work."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tensorferry.runtime.cpu.compiler import compiled_library, torch_thread_starter
from tensorferry.runtime.cpu.norm_source import NORM_SOURCE
from tensorferry.runtime.cpu.observers import is_plain_memory, is_unobserved


@cache
def norm_library() -> ctypes.CDLL | None:
    # Memory bounds these loops, so wider vectors gain nothing.
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if library := compiled_library(NORM_SOURCE, "-O3" + " -mavx2 -mfma" * has_avx2):
        sizes_and_addresses: list[Any] = [*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 8]
        library.normalize.argtypes = [*sizes_and_addresses, ctypes.c_double, ctypes.c_double]
        library.find_gradients.argtypes = sizes_and_addresses
    return library


def compiled_norm(x: Tensor, vectors: tuple[Any, ...], momentum: float, eps: float) -> tuple[Tensor, Tensor] | None:
    """The result, and rows of the mean, the inverse deviation and the variance.

    `vectors` are the weight, the bias, the running mean and the running variance.
    """
    if not (_suits_norm_routine([x], vectors) and (library := norm_library())):
        return None
    result, found = x.new_empty_strided(x.shape, x.stride()), x.new_empty(3, x.shape[1])
    return (result, found) if library.normalize(*_norm_arguments(x, result, found, *vectors), momentum, eps) else None


def compiled_norm_gradients(gradient: Tensor, x: Tensor, weight: Any, found: Tensor, needs_x: bool) -> Any:
    """Those of `x`, the weight and the bias."""
    is_alike = gradient.shape == x.shape and found.shape == (3, x.shape[1]) and found.is_contiguous()
    if not (is_alike and is_plain_memory(found) and _suits_norm_routine([x, gradient], [weight])):
        return None
    if (library := norm_library()) is None:
        return None
    of_x = x.new_empty_strided(x.shape, x.stride()) if needs_x else None
    of_weight, of_bias = x.new_empty(x.shape[1]), x.new_empty(x.shape[1])
    is_done = library.find_gradients(*_norm_arguments(x, gradient, of_x, found, weight, of_weight, of_bias))
    return (of_x, of_weight, of_bias) if is_done else None


def _suits_norm_routine(images: list[Tensor], vectors: Any) -> bool:
    """The routine trusts these sizes."""
    shape = images[0].shape[1:2]
    return (
        is_unobserved()
        and all(is_plain_memory(x) and x.movedim(1, -1).is_contiguous() for x in images)
        and all(each is None or _is_channel_vector(each, shape) for each in vectors)
    )


def _is_channel_vector(x: Tensor, shape: torch.Size) -> bool:
    is_plain = type(x) is Tensor or isinstance(x, nn.Parameter)
    return is_plain and x.shape == shape and is_plain_memory(x.detach()) and x.is_contiguous()


def _norm_arguments(x: Tensor, *others: Tensor | None) -> list[Any]:
    addresses = [None if each is None else each.data_ptr() for each in (x, *others)]
    return [x.numel() // x.shape[1], x.shape[1], torch.get_num_threads(), torch_thread_starter(), *addresses]
