"""torch keeps a GPU's freed memory for the next step, but leaves the CPU's to the C library."""

import ctypes
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@cache
def keep_freed_memory() -> None:
    """Have glibc keep up to 2 GiB, unless the user has tuned it.

    It would give back the activations after each training step, and faulting them in again can take a third of a step.
    """
    tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_"} & set(os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned and "malloc" not in os.environ.get("GLIBC_TUNABLES", ""):
        mallopt = ctypes.CDLL(None).mallopt
        # Either call stops glibc from raising this limit, so it goes at once to where that would end.
        if mallopt(_M_MMAP_THRESHOLD, 32 << 20):
            mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
