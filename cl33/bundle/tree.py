"""A set of files with the hashes that they must have. Each file is verified here before use."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from cl33.bundle.damage import LFS_CAUSE, incompleteness
from cl33.bundle.folders import beside
from cl33.bundle.manifest import MANIFEST, files_to_list, read_manifest, sha256
from cl33.errors import AuditError, ManifestMismatch

Kind = Literal["changed", "incomplete", "misplaced", "missing", "unlisted"]
# Changed line endings are looked for only in files up to this size.
MAX_SOURCE_BYTES = 16 << 20
# These files belong to a checkpoint that lies beside them.
CONFIG_FILE, TOKENIZER_FILE = "config.json", "tokenizer.json"
# `cl33 train --save-every` keeps the checkpoints on the way in this subfolder.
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
    found: dict[str, str] = field(default_factory=dict)  # the hashes of the files read so far

    @classmethod
    def of_folder(cls, folder: Path) -> "Tree":
        if not folder.is_dir():
            raise AuditError(f"{folder}: no such folder")
        if not (folder / MANIFEST).is_file():
            raise AuditError(f"{folder / MANIFEST}: missing; cl33 freeze writes one")
        return cls(read_manifest(folder / MANIFEST), folder.joinpath, folder)

    @classmethod
    def as_it_stands(cls, folder: Path, names: list[str]) -> "Tree":
        """Trusts files that no manifest covers yet, unless one of them is plainly incomplete."""
        hashes = {name: sha256(folder / name) for name in names}
        for name in names:
            if cause := incompleteness(folder / name):
                raise AuditError(f"{folder / name}: {cause}")
        return cls(hashes, folder.joinpath, folder, found=dict(hashes))

    def verified(self, name: str) -> Path:
        if name not in self.hashes:
            raise ManifestMismatch(f"{name}: not listed in {MANIFEST}, so it is not loaded")
        if difference := self.difference(name):
            # A file that never arrived whole says nothing against whoever published it.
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
        absent = filter(None, (self.difference(name) for name in self._absent()))
        moved = {PurePosixPath(found.name).name for found in absent if found.kind == "misplaced"}
        names = set(files_to_list(self.folder) if self.folder else ()) - self.hashes.keys() - moved
        return [Difference("unlisted", name, f"not listed in {MANIFEST}") for name in sorted(names)]

    def differences(self) -> list[Difference]:
        return sorted([*filter(None, map(self.difference, self.hashes)), *self.unlisted()])

    def _absent(self) -> list[str]:
        return [name for name in self.hashes if self.folder and not self.locate(name).is_file()]

    def _hash(self, name: str) -> str:
        if name not in self.found:
            self.found[name] = sha256(self.locate(name))
        return self.found[name]

    def _absence(self, name: str) -> Difference:
        base = PurePosixPath(name).name
        if self.folder and base not in self.hashes and (self.folder / base).is_file():
            bytes_are = "the listed" if self._hash(base) == self.hashes[name] else "other"
            cause = f"listed under this path, but it lies at {base}, with {bytes_are} bytes"
            return Difference("misplaced", name, cause)
        return Difference("missing", name, f"missing, though {MANIFEST} lists it")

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


@dataclass(frozen=True)
class File:
    tree: Tree
    name: str

    @classmethod
    def loose(cls, path: Path) -> "File":
        """Opens a file by its path. If a manifest beside it lists it, it must match that."""
        if not path.is_file():
            raise AuditError(f"{path}: no such file")
        folder = path.parent
        if (folder / MANIFEST).is_file() and path.name in (tree := Tree.of_folder(folder)).hashes:
            return cls(tree, path.name)
        patterns = ("*.py", CONFIG_FILE, TOKENIZER_FILE)
        companions = [path, *(found for pattern in patterns for found in beside(path, pattern))]
        return cls(Tree.as_it_stands(folder, [file.name for file in companions]), path.name)

    def sibling(self, name: str) -> "File":
        return File(self.tree, PurePosixPath(self.name).with_name(name).as_posix())

    def verified(self) -> Path:
        return self.tree.verified(self.name)

    @property
    def sha256(self) -> str:
        self.verified()
        return self.tree.hashes[self.name]
