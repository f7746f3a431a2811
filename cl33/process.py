"""Settings of the process that torch reads as it is imported, and the return of freed memory."""

import ctypes
import os
import sys
from pathlib import Path


def tune_process() -> None:
    """Sets defaults that the user's own settings override. Call it before torch is imported."""
    # A large tensor is otherwise mapped afresh 4 KB at a time, which can take a quarter of a pass
    # through code that holds whole attention matrices. Torch warns if the kernel has no huge pages.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Threads that spin while they wait make a run three times slower beside one busy process.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def give_back_freed_memory() -> None:
    """Returns freed memory to the system. glibc would keep it, raising a later load's peak."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
