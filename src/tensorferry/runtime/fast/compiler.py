"""Build the C kernels once for a kind of processor, and keep them in the user's cache folder."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from tensorferry.runtime.fast.kernel_source import KERNEL_SOURCE

# The floats in a vector, the vectors that a row of a tile can spare registers for, and the compiler's flags.
_VECTOR_UNITS = {"AVX512": (16, 4, "-mavx512f -mfma"), "AVX2": (8, 2, "-mavx2 -mfma")}


class KernelLibrary(NamedTuple):
    functions: ctypes.CDLL
    lanes: int
    panel: int  # the outputs whose weights lie side by side
    parallel: int  # the address of the function that starts torch's own threads, or 0


@contextlib.contextmanager
def showing_progress(text: str) -> Iterator[None]:
    """On a terminal, show the text until the work is done."""
    is_shown = sys.stderr is not None and sys.stderr.isatty()
    if is_shown:
        print(text, end="\r", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if is_shown:
            print(" " * len(text), end="\r", file=sys.stderr, flush=True)


@cache
def kernel_library(dtype: torch.dtype) -> KernelLibrary | None:
    """None where there is no C compiler that builds it. Torch's kernels then do all the work."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    narrow = (4, 4 if platform.machine() == "aarch64" else 2, "")
    return built_library(dtype, *_VECTOR_UNITS.get(torch.backends.cpu.get_cpu_capability(), narrow))


def built_library(dtype: torch.dtype, lanes: int, vectors: int, unit_flags: str) -> KernelLibrary | None:
    number = {torch.float32: "float", torch.int32: "int32_t"}[dtype]
    flags = f"-O2 -ffp-contract=fast -fwrapv -shared -fPIC {unit_flags}"
    flags += f" -DNUMBER={number} -DLANES={lanes} -DVECTORS={vectors}"
    key = hashlib.sha256(f"{platform.machine()} {flags} {KERNEL_SOURCE}".encode()).hexdigest()[:32]
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    kept = Path(cache_home, "tensorferry", "kernels", f"{key}.so")
    # A relative path would run whatever lies in the working folder.
    library = _load_or_build(kept if kept.is_absolute() else None, flags)
    if library is None:
        return None
    library.run.argtypes = library.rescale.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int64]
    library.run_chain.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 6]
    # Threads of a second OpenMP would compete with torch's, so this finds the one that torch is linked to.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return KernelLibrary(library, lanes, lanes * vectors, ctypes.cast(parallel, ctypes.c_void_p).value or 0)


def _load_or_build(kept: Path | None, flags: str) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        if kept:
            return ctypes.CDLL(str(kept))
    command = [*shlex.split(os.environ.get("CC") or "cc"), *flags.split(), "-x", "c", "-", "-o"]
    with contextlib.suppress(OSError, subprocess.SubprocessError), tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        with showing_progress("Compiling the model's kernels, once for this computer..."):
            subprocess.run(
                [*command, built], input=KERNEL_SOURCE.encode(), capture_output=True, check=True, timeout=120
            )
        with contextlib.suppress(OSError):
            if kept:
                _keep(built.read_bytes(), kept)
                return ctypes.CDLL(str(kept))
        return ctypes.CDLL(str(built))
    return None


def _keep(content: bytes, path: Path) -> None:
    """Other processes find the file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, open(Path(folder, path.name), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, path)
