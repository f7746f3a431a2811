"""What can be settled about this process without torch: its threads, its memory and its device."""

import ctypes
import gc
import os
import re
import sys
from pathlib import Path

from cl33.errors import AuditError

# These are glibc's numbers for two settings of `mallopt`.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# A block up to the first size is reused once it is freed. That covers a layer's attention
# matrices for one row. Up to the second size stays free at the heap's end.
REUSED_BYTES, KEPT_BYTES = 64 << 20, 256 << 20


def tune_process() -> None:
    """Sets defaults that the user's own settings override. Call it before torch is imported."""
    # A large tensor is otherwise mapped afresh 4 KB at a time, which can take a quarter of a pass
    # through code that holds whole attention matrices. Torch warns if the kernel has no huge pages.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # The kernel zeroes each block that is mapped afresh, which takes a tenth of such a pass too.
    is_set = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not is_set and _glibc("mallopt", _M_MMAP_THRESHOLD, REUSED_BYTES):
        _glibc("mallopt", _M_TRIM_THRESHOLD, KEPT_BYTES)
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
    _glibc("malloc_trim", 0)


def _glibc(function: str, *arguments: int) -> bool:
    """Calls one of the allocator's functions, if there is one. Returns whether that worked."""
    found = sys.platform == "linux" and getattr(ctypes.CDLL(None), function, None)
    return bool(found and found(*arguments))
