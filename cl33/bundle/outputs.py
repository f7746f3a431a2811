"""Refuses a bad output before a command does any work. The writer has the last word."""

import filecmp
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cl33.bundle.folders import is_report
from cl33.bundle.inputs import identity, is_input, overwritten, will_write
from cl33.bundle.manifest import LEDGER, MANIFEST, read_manifest
from cl33.errors import AuditError


def check_outputs(
    outputs: Iterable[Path | None],
    inputs: Iterable[Path | None] = (),
    *,
    if_exists: str = "",
    may_be_listed: bool = False,
) -> None:
    """Refuses an output that is an input, a bundle's file or another output, or is not writable.

    Links are followed, and None is skipped. An input that is a folder stands for every file in it
    but our own reports. A pipe or a device, such as /dev/null, is always a good output. With
    `if_exists`, every existing file is refused, and that text tells the user what to do. With
    `may_be_listed`, a bundle's file is not refused as such.
    """
    read = {identity(path) for path in inputs if path}
    written = set()
    for path in filter(None, outputs):
        target, key = Path(os.path.realpath(path)), identity(path)
        if path.exists() and not path.is_file() and not path.is_dir():
            continue
        if if_exists and path.exists():
            raise AuditError(f"{path}: exists; {if_exists}")
        in_input = path.is_file() and not read.isdisjoint(map(identity, target.parents))
        if key in read or is_input(path) or (in_input and not is_report(path)):
            raise overwritten(path)
        if key in written:
            raise AuditError(f"{path}: would be overwritten; give each output a file of its own")
        listed = () if if_exists or may_be_listed else _bundle_files(path.absolute(), target)
        if key in map(identity, listed):
            raise AuditError(f"{path}: would be overwritten, and is a file of a bundle")
        parent = next(folder for folder in target.parents if folder.exists())
        is_read_only = path.exists() and not os.access(path, os.W_OK)
        if path.is_dir() or is_read_only or not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise AuditError(f"{path}: cannot write a file there")
        written.add(key)
        if not if_exists:
            will_write(path)


def not_copies(folder: Path, names: Iterable[str], *sources: Path) -> list[Path]:
    """Returns these files of `folder`, apart from those that a source folder has byte for byte."""

    def is_copy(name: str, source: Path) -> bool:
        return bool(filecmp.cmpfiles(folder, source, [name], shallow=False)[0])

    return [folder / name for name in names if not any(is_copy(name, one) for one in sources)]


def _bundle_files(*paths: Path) -> Iterator[Path]:
    """Yields the files of each bundle whose folder is above one of these paths."""
    for folder in {folder for path in paths for folder in path.parents}:
        if (folder / MANIFEST).is_file():
            yield from (folder / MANIFEST, folder / LEDGER)
            with suppress(AuditError):  # Whoever opens the bundle reports a bad manifest.
                yield from map(folder.joinpath, read_manifest(folder / MANIFEST))
