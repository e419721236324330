"""Memory that goes straight back to the system. malloc would keep a spent buffer for each thread that filled one."""

import mmap
import sys
from contextlib import suppress


def own_pages(size: int) -> mmap.mmap:
    """They cost nothing until they are written."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every kernel.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
