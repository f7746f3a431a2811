"""A run makes its files in the work folder, and copies them out only when all of them exist.

A file that equals its staged original is no obstacle, so the same command can finish a copy that
was killed half-way.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cl33.bundle.files import copy_file
from cl33.bundle.outputs import check_outputs, not_copies


def folder_of(state_file: Path) -> Path:
    folder = state_file.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Waits until no other process is using `path`. A killed process releases its lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path}.lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        print(f"{path}: waiting for another run that is using it", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield


def refuse_to_overwrite(
    folder: Path, names: Iterable[str], staged: Sequence[Path], cure: str
) -> None:
    check_outputs(not_copies(folder, names, *staged), if_exists=cure)


def copy_out(staged: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        copy_file(staged / name, folder / name)
