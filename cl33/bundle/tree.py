"""Files and the hashes that they must have. Nothing is loaded or imported except through here."""

import hashlib
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

import numpy as np

from cl33.bundle.manifest import MANIFEST, files_to_list, read_manifest, sha256
from cl33.errors import AuditError, ManifestMismatch

Kind = Literal["changed", "incomplete", "misplaced", "missing", "unlisted"]
MAX_TEXT_BYTES = 16 << 20


class Difference(NamedTuple):
    kind: Kind
    name: str
    cause: str

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


@dataclass(eq=False)
class Tree:
    """`locate` finds a file by name, and may download it. Each file is hashed once a run."""

    hashes: dict[str, str]
    locate: Callable[[str], Path]
    folder: Path | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    cure: str = "restore it, or run cl33 freeze if the change is yours"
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
        """For files that no manifest covers yet."""
        hashes = {name: sha256(folder / name) for name in names}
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
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(MAX_TEXT_BYTES)
        if start.startswith(b"version https://git-lfs"):
            cause = "a Git LFS pointer in place of the file; run git lfs pull"
            return Difference("incomplete", name, cause)
        if hashlib.sha256(start.replace(b"\r\n", b"\n")).hexdigest() == self.hashes[name]:
            cause = "its line endings became CRLF; clone again with core.autocrlf=false"
            return Difference("changed", name, cause)
        if _is_cut_off(path, name, start) and size < self.sizes.get(name, size + 1):
            cause = f"cut off at {size:,} bytes; download or copy it again"
            return Difference("incomplete", name, cause)
        hashes = f"sha256 {self.found[name][:12]}..., listed {self.hashes[name][:12]}..."
        return Difference("changed", name, f"does not match its hash ({hashes}); {self.cure}")


def _is_cut_off(path: Path, name: str, start: bytes) -> bool:
    """Only where the format proves it: an archive with no end, an array short of its header."""
    if start.startswith(b"PK\x03\x04"):
        return not zipfile.is_zipfile(path)
    if start.startswith(b"\x93NUMPY"):
        try:
            np.load(path, mmap_mode="r")
        except (ValueError, EOFError) as error:
            return "greater than file size" in str(error) or "EOF" in str(error)
    return not start and name.endswith((".pt", ".npy", ".npz"))


@dataclass(frozen=True)
class File:
    tree: Tree
    name: str

    @classmethod
    def loose(cls, path: Path) -> "File":
        """A file given by its path: judged by the manifest beside it, if one lists it."""
        if not path.is_file():
            raise AuditError(f"{path}: no such file")
        folder = path.parent
        if (folder / MANIFEST).is_file() and path.name in (tree := Tree.of_folder(folder)).hashes:
            return cls(tree, path.name)
        beside = [code.name for code in sorted(folder.glob("*.py")) if code.is_file()]
        return cls(Tree.as_it_stands(folder, [path.name, *beside]), path.name)

    def verified(self) -> Path:
        return self.tree.verified(self.name)

    @property
    def sha256(self) -> str:
        self.verified()
        return self.tree.hashes[self.name]
