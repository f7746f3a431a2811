"""Settings of the memory allocator and the garbage collector."""

import atexit
import ctypes
import gc
import os
import sys
from pathlib import Path


def tune_memory() -> None:
    """Asks torch to use huge pages, and shortens the exit. Call it before torch is imported.

    Each large tensor is otherwise mapped afresh 4 KB at a time, which can take a quarter of a pass
    through code that holds whole attention matrices. Torch warns if the kernel has no such pages.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Python would otherwise spend seconds at exit searching torch and transformers for garbage.
    atexit.register(gc.freeze)


def give_back_freed_memory() -> None:
    """Returns freed memory to the system. glibc would keep it, raising a later load's peak."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
