"""Build C routines once for a kind of processor, and keep them in the user's cache folder."""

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

import torch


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


def compiled_library(source: str, flags: str) -> ctypes.CDLL | None:
    """None where there is no C compiler that builds it."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    flags += " -ffp-contract=fast -shared -fPIC"
    key = hashlib.sha256(f"{platform.machine()} {flags} {source}".encode()).hexdigest()[:32]
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    kept = Path(cache_home, "tensorferry", "kernels", f"{key}.so")
    # A relative path would run whatever lies in the working folder.
    return _load_or_build(kept if kept.is_absolute() else None, source, flags)


@cache
def torch_thread_starter() -> int:
    """The address of `GOMP_parallel` in torch's own OpenMP, or 0. A second one's threads would compete with it."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return ctypes.cast(parallel, ctypes.c_void_p).value or 0


def _load_or_build(kept: Path | None, source: str, flags: str) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        if kept:
            return ctypes.CDLL(str(kept))
    command = [*shlex.split(os.environ.get("CC") or "cc"), *flags.split(), "-x", "c", "-", "-lm", "-o"]
    with contextlib.suppress(OSError, subprocess.SubprocessError), tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        with showing_progress("Compiling the model's kernels, once for this computer..."):
            subprocess.run([*command, built], input=source.encode(), capture_output=True, check=True, timeout=120)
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
