"""A set of files with the hashes that they must have. Each file is verified here before use."""

import hashlib
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from cl33.bundle.damage import LFS_CAUSE, incompleteness
from cl33.bundle.folders import beside
from cl33.bundle.manifest import (
    LEDGER,
    MANIFEST,
    files_to_list,
    read_manifest,
    require_listable,
    sha256,
)
from cl33.errors import AuditError, ManifestMismatch, escaped

Kind = Literal["changed", "incomplete", "misplaced", "missing", "unlisted"]
# Changed line endings are looked for only in files up to this size.
MAX_SOURCE_BYTES = 16 << 20
# These files describe the checkpoint in the same folder.
CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
# `cl33 train --save-every` keeps its intermediate checkpoints in this subfolder.
STEPS = "steps"


class Difference(NamedTuple):
    kind: Kind
    name: str
    cause: str

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


@dataclass(eq=False)
class Tree:
    """`locate` finds a file by its name, and may download it. No file is hashed twice in a run."""

    hashes: dict[str, str]
    locate: Callable[[str], Path]
    folder: Path | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    cure: str = "restore it, or run cl33 manifest or cl33 freeze if the change is yours"
    found: dict[str, str] = field(default_factory=dict)  # The hashes of the files read so far.

    @classmethod
    def of_folder(cls, folder: Path) -> "Tree":
        if not folder.is_dir():
            raise AuditError(f"{folder}: no such folder")
        if (folder / MANIFEST).is_file():
            return cls(read_manifest(folder / MANIFEST), folder.joinpath, folder)
        if files_to_list(folder) or not (folder / LEDGER).is_file():
            raise AuditError(f"{folder / MANIFEST}: missing; cl33 freeze writes one")
        return cls({}, folder.joinpath, folder)  # Its ledger takes everything from the Hub.

    @classmethod
    def as_it_stands(cls, folder: Path, names: list[str] | None = None) -> "Tree":
        """Hashes the named files, or all of them, without a manifest. Refuses a truncated file."""
        if not folder.is_dir():
            raise AuditError(f"{folder}: no such folder")
        require_listable(folder, names := files_to_list(folder) if names is None else names)
        for name in names:
            if cause := incompleteness(folder / name):
                raise AuditError(f"{folder / name}: {cause}")
        hashes = {name: sha256(folder / name) for name in names}
        return cls(hashes, folder.joinpath, folder, found=dict(hashes))

    def verified(self, name: str) -> Path:
        if name not in self.hashes:
            raise ManifestMismatch(f"{name}: not listed in {MANIFEST}, so it is not loaded")
        if difference := self.difference(name):
            # A truncated download is the user's problem, and must not fail the release.
            failure = AuditError if difference.kind == "incomplete" else ManifestMismatch
            raise failure(str(difference))
        return self.locate(name)

    def difference(self, name: str) -> Difference | None:
        path = self.locate(name)
        if not path.is_file():
            return self._absence(name)
        if self._hash(name) == self.hashes[name]:
            return None
        return self._diagnosis(name, path)

    def unlisted(self) -> list[Difference]:
        names = self._strays - set(map(self._misplaced, self.hashes))
        cause = f"not listed in {MANIFEST}"
        return [Difference("unlisted", escaped(name), cause) for name in sorted(names)]

    def differences(self) -> list[Difference]:
        return sorted([*filter(None, map(self.difference, self.hashes)), *self.unlisted()])

    @cached_property
    def _strays(self) -> set[str]:
        return set(files_to_list(self.folder) if self.folder else ()) - self.hashes.keys()

    @cached_property
    def _strays_by_look(self) -> dict[str, str]:
        return {_look(name): name for name in self._strays}

    def _misplaced(self, name: str) -> str | None:
        """Finds a listed file under a name that looks the same, or at the top of the folder."""
        twin = self._strays_by_look.get(_look(name))
        if self._strays and (path := self.locate(name)).is_file():
            # On macOS, both spellings open the same file.
            return twin if twin and path.samefile(self.locate(twin)) else None
        return twin or self._strays_by_look.get(_look(PurePosixPath(name).name))

    def _hash(self, name: str) -> str:
        if name not in self.found:
            self.found[name] = sha256(self.locate(name))
        return self.found[name]

    def _absence(self, name: str) -> Difference:
        if not (other := self._misplaced(name)):
            return Difference("missing", name, f"missing, though {MANIFEST} lists it")
        bytes_are = "the listed" if self._hash(other) == self.hashes[name] else "other"
        cause = f"listed under this path, but it lies at {other}, with {bytes_are} bytes"
        if _look(other) == _look(name):
            cause += f"; the names differ in case or Unicode form: {name!a} and {other!a}"
        return Difference("misplaced", name, cause)

    def _diagnosis(self, name: str, path: Path) -> Difference:
        cause = incompleteness(path)
        is_full_size = name in self.sizes and path.stat().st_size >= self.sizes[name]
        if cause and (cause == LFS_CAUSE or not is_full_size):
            return Difference("incomplete", name, cause)
        with path.open("rb") as file:
            with_line_feeds = file.read(MAX_SOURCE_BYTES).replace(b"\r\n", b"\n")
        if hashlib.sha256(with_line_feeds).hexdigest() == self.hashes[name]:
            cause = "its line endings became CRLF; clone again with core.autocrlf=false"
            return Difference("changed", name, cause)
        hashes = f"sha256 {self.found[name][:12]}..., listed {self.hashes[name][:12]}..."
        return Difference("changed", name, f"does not match its hash ({hashes}); {self.cure}")


def _look(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def listed_hashes(folder: Path) -> dict[str, str]:
    """Returns the hashes in this folder's manifest. A steps/ folder uses its parent's."""
    if (folder / MANIFEST).is_file():
        return read_manifest(folder / MANIFEST)
    above = listed_hashes(folder.parent) if folder.name == STEPS else {}
    return {n.removeprefix(f"{STEPS}/"): h for n, h in above.items() if n.startswith(f"{STEPS}/")}


def verify_listed(folder: Path, wanted: Callable[[str], bool]) -> None:
    """Verifies the wanted files among those that the folder's manifest lists, if it has one."""
    tree = Tree(listed_hashes(folder), folder.joinpath, folder)
    for name in filter(wanted, tree.hashes):
        tree.verified(name)


@dataclass(frozen=True)
class File:
    tree: Tree
    name: str

    @classmethod
    def loose(cls, path: Path) -> "File":
        """Opens a file by its path. If its folder's manifest lists it, the hash must match."""
        if not path.is_file():
            raise AuditError(f"{path}: no such file")
        folder = path.parent
        if path.name in (listed := listed_hashes(folder)):
            return cls(Tree(listed, folder.joinpath, folder), path.name)
        patterns = ("*.py", CONFIG_FILE, TOKENIZER_FILE, TOKENIZER_CONFIG, CHAT_TEMPLATE)
        companions = [path, *(found for pattern in patterns for found in beside(path, pattern))]
        found = {file.name: sha256(file) for file in companions}
        hashes = {name: listed.get(name, digest) for name, digest in found.items()}
        return cls(Tree(hashes, folder.joinpath, folder, found=found), path.name)

    def sibling(self, name: str) -> "File":
        return File(self.tree, PurePosixPath(self.name).with_name(name).as_posix())

    def verified(self) -> Path:
        return self.tree.verified(self.name)

    @property
    def sha256(self) -> str:
        self.verified()
        return self.tree.hashes[self.name]
