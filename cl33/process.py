"""What can be settled about this process without torch: its threads, its memory and its device."""

import ctypes
import gc
import os
import re
import sys
from pathlib import Path

from cl33.errors import AuditError


def tune_process() -> None:
    """Sets defaults that the user's own settings override. Call it before torch is imported."""
    # A large tensor is otherwise mapped afresh 4 KB at a time, which can take a quarter of a pass
    # through code that holds whole attention matrices. Torch warns if the kernel has no huge pages.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Threads that spin while they wait make a run three times slower beside one busy process.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Importing torch and transformers otherwise sets off many full collections, which free nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)


def well_formed_device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name):
        raise AuditError(f"--device {name}: give cpu, cuda or cuda:N")
    return name


def give_back_freed_memory() -> None:
    """Returns freed memory to the system. glibc would keep it, raising a later load's peak."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
