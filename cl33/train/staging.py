"""A run makes its files in the work folder, and copies them out only when all of them are there.

A copy that was killed half-way is recognised by comparing with the staged files, so the same
command can finish it without ever writing over somebody's only copy of a model.
"""

import filecmp
from collections.abc import Iterable, Sequence
from pathlib import Path

from cl33.bundle.files import copy_file
from cl33.errors import AuditError


def folder_of(state_file: Path) -> Path:
    folder = state_file.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def refuse_to_overwrite(
    folder: Path, names: Iterable[str], staged: Sequence[Path], cure: str
) -> None:
    """Raises if `folder` has one of these files, unless it is a copy from a `staged` folder."""
    for name in names:
        path, originals = folder / name, (one / name for one in staged if (one / name).is_file())
        if path.exists() and not any(filecmp.cmp(path, one, shallow=False) for one in originals):
            raise AuditError(f"{path}: exists; {cure}")


def copy_out(staged: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        copy_file(staged / name, folder / name)
