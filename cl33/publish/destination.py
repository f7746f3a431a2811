"""The folder that an export writes: new, empty, or an intact release that an export wrote."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cl33.bundle.files import read_json
from cl33.bundle.manifest import LEDGER, MANIFEST, files_to_list, sha256
from cl33.bundle.tree import Tree
from cl33.errors import AuditError

STATED, MODEL_CODE = "stated.json", "modeling_cl33.py"
# It lies in the folder, so that files move within one file system. No manifest lists such a name.
_STAGING = ".0.export"


@contextmanager
def staging(folder: Path, bundle: Path | None) -> Iterator[Path]:
    """Yields an empty folder, whose files replace the earlier release if the block finishes."""
    if bundle and folder.resolve().is_relative_to(bundle.resolve()):
        raise AuditError(f"{folder}: lies inside the bundle; name a folder outside it")
    if folder.exists() and not folder.is_dir():
        raise AuditError(f"{folder}: exists; name a new or empty folder")
    is_new, staged, lock = not folder.exists(), folder / _STAGING, folder / f"{_STAGING}.lock"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise AuditError(f"{folder}: another export is writing it; wait for that to end") from None
    try:
        with held:
            _earlier_release(folder)
            shutil.rmtree(staged, ignore_errors=True)  # A killed export may have left it.
            staged.mkdir()
            try:
                yield staged
                _replace(folder, _earlier_release(folder), staged)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
    finally:
        with suppress(OSError):
            lock.unlink(missing_ok=True)
            if is_new:
                folder.rmdir()  # It fails unless the folder is still empty.


def _earlier_release(folder: Path) -> set[str]:
    """Returns the files that may be replaced, and refuses a folder that holds any other work."""
    names = {
        *files_to_list(folder),
        *(one for one in (LEDGER, MANIFEST) if (folder / one).exists()),
    }
    if not names:
        return names
    if not names >= {STATED, MODEL_CODE, MANIFEST}:
        raise AuditError(f"{folder}: exists, and is no release of cl33; name a new or empty folder")
    # A manifest can be written again, and omits the ledger. Release 0.4 kept nothing else.
    written = read_json(folder / STATED).get("files") or Tree.of_folder(folder).hashes
    for name in sorted(names - {STATED, MANIFEST} - ({LEDGER} - written.keys())):
        if written.get(name) != sha256(folder / name):
            cure = "move it away, or name another folder"
            raise AuditError(f"{folder / name}: no export wrote it as it is now; {cure}")
    return names


def _replace(folder: Path, earlier: set[str], staged: Path) -> None:
    names = [*files_to_list(staged), LEDGER, MANIFEST]
    for name in earlier - set(names):
        (folder / name).unlink()
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(folder / name)
