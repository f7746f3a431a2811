"""Remembers each file that a run reads, so that no write of that run can destroy one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from cl33.errors import AuditError


@dataclass
class _Run:
    read: dict[object, Path] = field(default_factory=dict)  # By each file's identity.
    written: set[str] = field(default_factory=set)  # A run may read and rewrite its own files.
    due: set[object] = field(default_factory=set)  # The files that it has said it will replace.


_runs: list[_Run] = []


@contextmanager
def guarded_run() -> Iterator[None]:
    """Starts with no file noted. What is read inside it is forgotten at its end."""
    _runs.append(_Run())
    try:
        yield
    finally:
        _runs.pop()


def identity(path: Path) -> object:
    """Is equal for all names of one file, whether or not that file exists yet."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def overwritten(path: Path) -> AuditError:
    return AuditError(f"{path}: would be overwritten, and is an input of this run")


def reading(*paths: Path) -> Path:
    """Notes files that are about to be opened, or handed to a library. Returns the last path."""
    for run in _runs[-1:]:
        for path in paths:
            if path.is_file() and os.path.realpath(path) not in run.written:
                if identity(path) in run.due:
                    raise overwritten(path)
                run.read[identity(path)] = path.absolute()
    return paths[-1]


def is_input(path: Path) -> bool:
    known = _runs[-1].read.get(identity(path)) if _runs else None
    return bool(known and identity(known) == identity(path))  # A new file may reuse an identity.


def will_write(path: Path) -> None:
    """From now on, reading this file is refused, which saves the wait for the write."""
    for run in _runs[-1:]:
        run.due.add(identity(path))


def has_written(path: Path) -> None:
    for run in _runs[-1:]:
        run.written.add(os.path.realpath(path))
