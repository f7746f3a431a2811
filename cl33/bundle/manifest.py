"""SHA256SUMS in every dialect that `sha256sum -c` takes, read more strictly than it does."""

import hashlib
import os
import re
from pathlib import Path, PurePosixPath, PureWindowsPath

from cl33.bundle.files import read_text
from cl33.errors import AuditError, first_line

MANIFEST = "SHA256SUMS"
LEDGER = "ledger.toml"
MAX_MANIFEST_BYTES = 1 << 20

_HASH = r"(?P<hash>[0-9a-fA-F]{64})"
_DIALECTS = (
    re.compile(rf"{_HASH}[ \t][ *]?(?P<name>.+)"),
    re.compile(rf"SHA(?:2-)?256 ?\((?P<name>.+)\) ?= ?{_HASH}"),
)
_ESCAPES = {"\\": "\\", "n": "\n", "r": "\r"}


def read_manifest(path: Path) -> dict[str, str]:
    """File name → lower-case hash."""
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
    """The name in its plain form, if it stays inside the folder on every platform."""
    windows = PureWindowsPath(name)
    if windows.anchor or ".." in windows.parts or not windows.parts:
        raise ValueError(f"{name} is not a path inside the folder")
    return PurePosixPath(name).as_posix()


def format_manifest(hashes: dict[str, str]) -> str:
    def line(name: str) -> str:
        escaped = name.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
        mark = "\\" if escaped != name else ""
        if name != name.rstrip():  # in the usual form its last spaces would be lost
            return f"{mark}SHA256 ({escaped}) = {hashes[name]}\n"
        return f"{mark}{hashes[name]}  {escaped}\n"

    return "".join(map(line, sorted(hashes)))


def sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise AuditError(f"{path}: {first_line(error)}") from error


def files_to_list(folder: Path) -> list[str]:
    """What a manifest of this folder should cover. Links to files count, as in a Hub snapshot."""
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _is_litter(name)]
        names += [Path(parent, name).relative_to(folder) for name in files if not _is_litter(name)]
    return sorted({name.as_posix() for name in names} - {MANIFEST, LEDGER})


def _is_litter(name: str) -> bool:
    return name.startswith(".git") or name in (".cache", "__pycache__", ".DS_Store")
