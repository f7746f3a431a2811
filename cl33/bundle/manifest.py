"""Reads and writes SHA256SUMS. It takes each dialect of `sha256sum -c`, but no malformed line."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath

from cl33.bundle.files import read_text, write_text
from cl33.bundle.folders import files_in, is_report
from cl33.bundle.inputs import reading
from cl33.errors import AuditError, first_line

MANIFEST = "SHA256SUMS"
LEDGER = "ledger.toml"
MAX_MANIFEST_BYTES = 32 << 20

_HASH = r"(?P<hash>[0-9a-fA-F]{64})"
_DIALECTS = (
    re.compile(rf"{_HASH}[ \t][ *]?(?P<name>.+)"),
    re.compile(rf"SHA(?:2-)?256 ?\((?P<name>.+)\) ?= ?{_HASH}"),
)
_ESCAPES = {"\\": "\\", "n": "\n", "r": "\r"}


def read_manifest(path: Path) -> dict[str, str]:
    """Returns each listed file's name with its hash in lower case."""
    hashes: dict[str, str] = {}
    for number, line in enumerate(read_text(path, MAX_MANIFEST_BYTES).split("\n"), 1):
        line = line.strip()
        if not line or line.startswith("#"):
            continue
        try:
            name, digest = _parse(line)
            if hashes.setdefault(name, digest) != digest:
                raise ValueError(f"a second, different hash for {name}")
        except ValueError as error:
            raise AuditError(f"{path}: line {number}: {error}") from error
    if not hashes:
        raise AuditError(f"{path}: empty: it lists no file")
    return hashes


def _parse(line: str) -> tuple[str, str]:
    escaped = line.startswith("\\")
    for dialect in _DIALECTS:
        if "\0" not in line and (found := dialect.fullmatch(line[escaped:])):
            name = found["name"]
            if escaped:
                name = re.sub(r"\\([\\nr])", lambda escape: _ESCAPES[escape[1]], name)
            return inside_name(name), found["hash"].lower()
    raise ValueError(f"malformed, not a SHA-256 hash and a file name: {line[:80]!r}")


def inside_name(name: str) -> str:
    """Normalises a file name, and refuses one that would leave the folder on any platform."""
    windows = PureWindowsPath(name)
    if windows.anchor or ".." in windows.parts or not windows.parts:
        raise ValueError(f"{name} is not a path inside the folder")
    return PurePosixPath(name).as_posix()


def format_manifest(hashes: dict[str, str]) -> str:
    def line(name: str) -> str:
        escaped = name.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
        mark = "\\" if escaped != name else ""
        if name != name.rstrip():  # The usual form would lose the trailing spaces.
            return f"{mark}SHA256 ({escaped}) = {hashes[name]}\n"
        return f"{mark}{hashes[name]}  {escaped}\n"

    return "".join(map(line, sorted(hashes)))


def write_manifest(folder: Path, hashes: dict[str, str]) -> None:
    """Replaces a symbolic link, because in a Hub snapshot it points into the shared cache.

    A folder with nothing to list gets no manifest, since an empty one looks like a damaged one.
    """
    require_listable(folder, hashes)
    if hashes:
        write_text(folder / MANIFEST, format_manifest(hashes), follow_link=False, is_update=True)
    else:
        (folder / MANIFEST).unlink(missing_ok=True)


def require_listable(folder: Path, names: Iterable[str]) -> None:
    """Refuses names that `read_manifest` would not read back."""
    size = 0
    for name in names:
        try:
            size += len(format_manifest({inside_name(name): "0" * 64}).encode())
        except ValueError as error:
            cause = "is not UTF-8" if isinstance(error, UnicodeError) else "is a path on Windows"
            raise AuditError(f"{folder / name}: its name {cause}; rename it") from error
    if size > MAX_MANIFEST_BYTES:
        raise AuditError(f"{folder}: has too many files for a manifest; move the corpus out of it")


def sha256(path: Path) -> str:
    try:
        with reading(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise AuditError(f"{path}: {first_line(error)}") from error


def files_to_list(folder: Path) -> list[str]:
    """Returns the names that a manifest of this folder should cover."""
    names = (name for name in files_in(folder) if name not in (MANIFEST, LEDGER))
    return [name for name in names if not is_report(folder / name)]
