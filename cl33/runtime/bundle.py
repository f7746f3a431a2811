"""A bundle with its ledger. Opening one reads two small text files, and does not import torch."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from cl33 import paths
from cl33.bundle.download import pinned_tree
from cl33.bundle.files import read_text
from cl33.bundle.hub_model import HubModel
from cl33.bundle.ledger import Ledger, published_ledger, published_release, read_ledger
from cl33.bundle.manifest import LEDGER
from cl33.bundle.overlap import overlap_caution
from cl33.bundle.release import PUBLISHED, REFERENCE, folder_name, has_release_names
from cl33.bundle.settings import Settings
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import File, Tree
from cl33.errors import AuditError
from cl33.memo import Memo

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
        pins_required: bool = True,
    ) -> None:
        self.name, self.tree, self.ledger, self.ledger_path = name, tree, ledger, ledger_path
        self.settings = settings or Settings()
        self.subjects: dict[tuple[str, str], Subject] = {}
        self.hub_models = {
            key: HubModel(entry.hub, entry.revision, entry.sha256, pins_required)
            for key, entry in ledger.checkpoints.items()
            if entry.hub
        }
        self._slices = Memo()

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
        found = published_ledger() if path == paths.PUBLISHED_LEDGER else read_ledger(path)
        return cls(name, tree, found, path.absolute(), settings)

    @cached_property
    def ledger_sha256(self) -> str:
        """The hash of the ledger's text, in which line endings do not count."""
        if not self.ledger_path.is_file():  # `cl33 freeze` has yet to write it.
            return ""
        return hashlib.sha256(read_text(self.ledger_path).encode()).hexdigest()

    @property
    def has_operators(self) -> bool:
        """False if the ledger has only plain models, to which the paper's claims do not apply."""
        return not self.hub_models or len(self.hub_models) < len(self.ledger.checkpoints)

    @property
    def has_published_ledger(self) -> bool:
        return self.ledger == published_ledger()

    def file(self, name: str) -> File:
        return File(self.tree, name)

    def slice(self, name: str) -> Slice:
        def read() -> Slice:
            rows = self._read_slice(name)
            return rows.sample() if self.settings.quick else rows

        return self._slices.once(name, read)

    def use_slice(self, name: str, rows: Slice) -> None:
        """Replaces one of the ledger's slices with these rows."""
        self._slices[name] = rows

    @property
    def slices(self) -> dict[str, Slice]:
        """The slices that have been read so far."""
        return {str(name): one for name, one in self._slices.items() if isinstance(one, Slice)}

    def _read_slice(self, name: str) -> Slice:
        if not (entry := self.ledger.slices.get(name)):
            raise AuditError(f"{self.ledger_path}: there is no [slices.{name}]")
        if entry.wikitext:
            from cl33.text.windows import wikitext_slice

            return wikitext_slice(entry.wikitext, self.settings.wikitext).every(entry.every)
        assert entry.file
        return read_slice(self.tree.verified(entry.file), entry.file).every(entry.every)

    def subject(
        self, checkpoint: str | None = None, slice: str | None = None, device: str = "cpu"
    ) -> "Subject":
        """Finds a checkpoint and a slice by the ledger's names. The default is its first model."""
        from cl33.runtime.subject import Subject
        from cl33.runtime.vocabulary import require_gpt2

        checkpoint = checkpoint or next(iter(self.ledger.checkpoints), "")
        if not (entry := self.ledger.checkpoints.get(checkpoint)):
            raise AuditError(f"{self.ledger_path}: there is no [checkpoints.{checkpoint}]")
        if (checkpoint, device) not in self.subjects:
            probe = self.file(entry.probe) if entry.probe else None
            settings = replace(self.settings, adapter=self._adapter())
            source = self.hub_models.get(checkpoint) or self.file(entry.file)
            self.subjects[checkpoint, device] = Subject.open(source, probe, device, settings)
        subject = self.subjects[checkpoint, device]
        if slice and entry.hub and (stated := self.ledger.slices.get(slice)) and stated.wikitext:
            require_gpt2(subject.passes)  # A ledger's WikiText is cut with GPT-2's tokens.
        if slice and self._is_the_authors(slice) and (windows := subject.weights.authors_wikitext):
            if isinstance(windows, Slice):
                self.use_slice(f"{slice} of {checkpoint}", windows)
                return subject.on(windows)
            caution = (
                f"WikiText is cut by our protocol, as the script's mode did not run: {windows}"
            )
            subject.passes.notes[caution] = None
            return subject.on(self.slice(slice), caution)
        return subject.on(self.slice(slice)) if slice else subject

    def _is_the_authors(self, name: str) -> bool:
        """Whether a slice is WikiText, and its figures were not frozen under our own protocol."""
        stated = self.ledger.slices.get(name)
        is_frozen = any(
            one.slice == name and one.basis == "frozen" for one in self.ledger.rows.values()
        )
        return bool(stated and stated.wikitext and stated.every == 1 and not is_frozen)

    def unload_all_but(self, checkpoint: str | None = None, device: str | None = None) -> None:
        """Frees the other models' weights. What they measured is kept."""
        for key, subject in self.subjects.items():
            if key != (checkpoint, device):
                subject.weights.unload()

    def overlap(self, rows: Slice) -> str:
        """Returns a caution if a slice shares long runs of tokens within itself or with another."""
        others: dict[str, Slice] = {}
        for name, entry in self.ledger.slices.items():
            if entry.file and not rows.name.startswith(entry.file):
                with suppress(AuditError):  # A damaged slice has a result of its own.
                    others.setdefault(entry.file, self.slice(name))
        return overlap_caution(rows, list(others.values()))

    def paper_not_under_test(self) -> str:
        """Returns a warning if this looks like the release, but has none of the paper's figures."""
        entries = self.ledger.rows.values()
        if not has_release_names(self.tree) or any(one.basis == "paper" for one in entries):
            return ""
        return (
            "this folder has the release's file names, but its ledger holds its own figures, so"
            " the paper's figures are NOT under test; --ledger published tests those"
        )

    def limitations(self) -> list[str]:
        """Returns what a reader of any report on this bundle should know."""
        has_probe = any(entry.probe for entry in self.ledger.checkpoints.values())
        no_probe = (
            ""
            if has_probe or not self.has_operators
            else "this bundle has no probe, so only Claim 1 is audited"
        )
        return list(filter(None, [self.paper_not_under_test(), no_probe]))

    def _adapter(self) -> Path | None:
        """An adapter named by a flag is the user's own. One in a ledger must first be trusted."""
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
