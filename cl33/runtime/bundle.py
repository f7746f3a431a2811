"""A bundle with its ledger. Opening one reads two small text files, and does not import torch."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cl33 import paths
from cl33.bundle.download import pinned_tree
from cl33.bundle.files import read_text
from cl33.bundle.ledger import Ledger, published_release, read_ledger
from cl33.bundle.manifest import LEDGER
from cl33.bundle.release import PUBLISHED, REFERENCE, folder_name, has_release_names
from cl33.bundle.settings import Settings
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import File, Tree
from cl33.errors import AuditError

if TYPE_CHECKING:
    from cl33.runtime.subject import Subject


class Bundle:
    def __init__(
        self,
        name: str,
        tree: Tree,
        ledger: Ledger,
        ledger_path: Path,
        settings: Settings | None = None,
    ) -> None:
        self.name, self.tree, self.ledger, self.ledger_path = name, tree, ledger, ledger_path
        self.settings = settings or Settings()
        self.slices: dict[str, Slice] = {}
        self.subjects: dict[tuple[str, str], Subject] = {}
        self._slice_failures: dict[str, AuditError] = {}

    @classmethod
    def open(
        cls,
        bundle: str | Path = REFERENCE,
        ledger: str | Path | None = None,
        settings: Settings | None = None,
    ) -> "Bundle":
        """`bundle` is "reference", "published" or a folder; `ledger` is "published" or a file."""
        if bundle == PUBLISHED:
            name, tree, own = PUBLISHED, pinned_tree(published_release()), paths.PUBLISHED_LEDGER
        else:
            folder = (
                paths.REFERENCE if bundle == REFERENCE else Path(bundle).expanduser().absolute()
            )
            name, tree, own = folder_name(folder), Tree.of_folder(folder), folder / LEDGER
            if not own.exists() and has_release_names(tree):
                own = paths.PUBLISHED_LEDGER
            elif not own.exists() and not ledger:
                raise AuditError(f"{own}: missing; pass --ledger, or write one with cl33 freeze")
        path = paths.PUBLISHED_LEDGER if ledger == PUBLISHED else Path(ledger or own).expanduser()
        return cls(name, tree, read_ledger(path), path.absolute(), settings)

    @cached_property
    def ledger_sha256(self) -> str:
        """Of its text, so that line endings do not count."""
        return hashlib.sha256(read_text(self.ledger_path).encode()).hexdigest()

    def file(self, name: str) -> File:
        return File(self.tree, name)

    def slice(self, name: str) -> Slice:
        if name not in self.slices and name not in self._slice_failures:
            try:
                self.slices[name] = self._read_slice(name)
            except AuditError as error:
                self._slice_failures[name] = error
        if name in self._slice_failures:
            raise self._slice_failures[name]
        return self.slices[name]

    def _read_slice(self, name: str) -> Slice:
        if not (entry := self.ledger.slices.get(name)):
            raise AuditError(f"{self.ledger_path}: there is no [slices.{name}]")
        if entry.wikitext:
            from cl33.bundle.text import wikitext_slice

            return wikitext_slice(entry.wikitext, self.settings.wikitext).every(entry.every)
        assert entry.file
        return read_slice(self.tree.verified(entry.file), entry.file).every(entry.every)

    def subject(
        self, checkpoint: str | None = None, slice: str | None = None, device: str = "cpu"
    ) -> "Subject":
        """By the ledger's names. With no checkpoint named, the ledger's first."""
        from cl33.runtime.subject import Subject

        checkpoint = checkpoint or next(iter(self.ledger.checkpoints), "")
        if not (entry := self.ledger.checkpoints.get(checkpoint)):
            raise AuditError(f"{self.ledger_path}: there is no [checkpoints.{checkpoint}]")
        if (checkpoint, device) not in self.subjects:
            probe = self.file(entry.probe) if entry.probe else None
            settings = replace(self.settings, adapter=self._adapter())
            self.subjects[checkpoint, device] = Subject.open(
                self.file(entry.file), probe, device, settings
            )
        subject = self.subjects[checkpoint, device]
        return subject.on(self.slice(slice)) if slice else subject

    def _adapter(self) -> Path | None:
        """One named by a flag is the user's own. One named by a ledger is code like any other."""
        name = self.ledger.adapter
        if self.settings.adapter or not name:
            return self.settings.adapter
        if not self.settings.trust_code:
            raise AuditError(
                f"{name}: the ledger's adapter is code; read it, then pass --trust-code"
            )
        beside = self.ledger_path.parent
        if self.tree.folder and beside.resolve() == self.tree.folder.resolve():
            return self.tree.verified(name)
        return beside / name
