"""The compiled kernels, built for this processor's vectors."""

import ctypes
import platform
from functools import cache
from typing import NamedTuple

import torch

from tensorferry.runtime.cpu.compiler import compiled_library, torch_thread_starter
from tensorferry.runtime.fast.kernel_source import KERNEL_SOURCE

# The floats in a vector, the vectors that a row of a tile can spare registers for, and the compiler's flags.
_VECTOR_UNITS = {"AVX512": (16, 4, "-mavx512f -mfma"), "AVX2": (8, 2, "-mavx2 -mfma")}


class KernelLibrary(NamedTuple):
    functions: ctypes.CDLL
    lanes: int
    panel: int  # the outputs whose weights lie side by side
    parallel: int  # the address of the function that starts torch's own threads, or 0


@cache
def kernel_library(dtype: torch.dtype) -> KernelLibrary | None:
    """None where there is no C compiler that builds it. Torch's kernels then do all the work."""
    narrow = (4, 4 if platform.machine() == "aarch64" else 2, "")
    return built_library(dtype, *_VECTOR_UNITS.get(torch.backends.cpu.get_cpu_capability(), narrow))


def built_library(dtype: torch.dtype, lanes: int, vectors: int, unit_flags: str) -> KernelLibrary | None:
    number = {torch.float32: "float", torch.int32: "int32_t"}[dtype]
    flags = f"-O2 -fwrapv {unit_flags} -DNUMBER={number} -DLANES={lanes} -DVECTORS={vectors}"
    if (library := compiled_library(KERNEL_SOURCE, flags)) is None:
        return None
    library.run.argtypes = library.rescale.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int64]
    library.run_chain.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 6]
    library.run_gru.argtypes = [*[ctypes.c_void_p] * 5, *[ctypes.c_int64] * 2]
    return KernelLibrary(library, lanes, lanes * vectors, torch_thread_starter())
