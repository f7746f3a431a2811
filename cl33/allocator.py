"""How torch gets its memory on Linux."""

import os
from pathlib import Path


def ask_for_huge_pages() -> None:
    """Asks torch to use huge pages. Call it before torch is imported.

    Each large tensor is otherwise mapped afresh 4 KB at a time, which can take a quarter of a pass
    through code that holds whole attention matrices. Torch warns if the kernel has no such pages.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
