"""Adds a tokenizer, slices and a probe for a researcher who already has weights."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer

from cl33.bundle.checkpoints import read_checkpoint
from cl33.bundle.contents import find_weights, slice_file
from cl33.bundle.files import copy_file, write_text
from cl33.bundle.ledger import read_ledger
from cl33.bundle.manifest import LEDGER, sha256
from cl33.bundle.outputs import check_outputs, not_copies
from cl33.bundle.settings import Settings
from cl33.bundle.slices import Ids, read_slice
from cl33.bundle.tree import TOKENIZER_FILE, File, Tree
from cl33.errors import AuditError, Unsupported
from cl33.runtime.bundle import Bundle
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import tokenizer_for
from cl33.text.slice_making import (
    FROZEN,
    HELDOUT,
    cut_slices,
    read_sources,
    spread_rows,
    write_slices,
)
from cl33.text.tokenizer import (
    id_count,
    named_tokenizer,
    read_tokenizer,
    start_token,
    tokenizer_files,
)
from cl33.text.windows import started_windows
from cl33.train.destination import PROBE
from cl33.train.probe import probe_text, save_probe, train_probe
from cl33.train.recipe import ProbeTraining

PROBE_RECORDS = 500_000  # They take 1.4 GB at the published width.


def open_model(folder: Path, checkpoint: Path | None, device: str, settings: Settings) -> Subject:
    """Opens the model that is named, or else the ledger's first, or else the folder's only one."""
    tree, path = Tree.as_it_stands(folder), folder / LEDGER
    if not checkpoint and path.exists() and (ledger := read_ledger(path)).checkpoints:
        bundle = Bundle(folder.name, tree, ledger, path, settings, pins_required=False)
        return bundle.subject(device=device)
    return Subject.open(File(tree, find_weights(tree, checkpoint, None)[0]), None, device, settings)


def has_probe(folder: Path, checkpoint: Path | None) -> bool:
    if (folder / LEDGER).exists():
        return any(one.probe for one in read_ledger(folder / LEDGER).checkpoints.values())
    return find_weights(Tree.as_it_stands(folder), checkpoint, None)[1] is not None


class Additions:
    """Only ever adds new files to the folder. If `undo` unwinds, it removes them again."""

    def __init__(self, folder: Path, subject: Subject, column: str | None, undo: ExitStack) -> None:
        self.folder, self.subject, self.column, self.undo = folder, subject, column, undo

    def _new(self, path: Path) -> Path:
        check_outputs([path], if_exists="move it away to make it again")
        self.undo.callback(path.unlink, missing_ok=True)
        return path

    def tokenizer(self, name: str) -> None:
        """Saves the tokenizer beside the checkpoint."""
        source, tokenizer = self.subject.weights.source, named_tokenizer(name)
        if not isinstance(source, File):
            raise AuditError(f"{source}: a model on the Hub has a tokenizer of its own")
        size, fits = id_count(tokenizer), self.subject.model.vocab_size
        if size > fits:
            raise AuditError(f"{name}: has {size:,} tokens, and {source.name} only {fits:,}")
        path = source.tree.locate(source.sibling(TOKENIZER_FILE).name)
        if not path.exists():
            for file, text in tokenizer_files(tokenizer).items():
                if not (new := path.with_name(file)).exists():
                    write_text(self._new(new), text)
                    source.tree.hashes[source.sibling(file).name] = sha256(new)
        elif not tokenizer.get_vocab().items() <= read_tokenizer(path).get_vocab().items():
            raise AuditError(f"{path}: exists with other tokens; move it away to replace it")

    def slices(self, text: Path, context: int | None, has_probe: bool) -> str:
        """Says what is scored. With no probe to share the text with, that is all of it."""
        tokenizer, context = self._own_tokenizer(), context or self.subject.model.context
        streams = read_sources(text, tokenizer, self.column)
        stream = np.concatenate(list(streams.values())).astype(np.int32)
        whole = started_windows(str(text), stream, context, tokenizer).ids
        frozen: Ids = whole
        heldout: dict[str, Ids] = {}
        # The held-out rows are cut in any case, if there is enough text, for a later probe.
        with nullcontext() if has_probe else suppress(AuditError):
            frozen, heldout = cut_slices(streams, context)
            if (start := start_token(tokenizer)) is not None:  # The model sees it in every row.
                for rows in (frozen, *heldout.values()):
                    rows[:, 0] = start
        path = self.folder / FROZEN
        if not has_probe or (path.exists() and np.array_equal(read_slice(path, FROZEN).ids, whole)):
            frozen = whole
        with tempfile.TemporaryDirectory() as scratch:
            write_slices(Path(scratch), frozen, heldout)
            names = [FROZEN, HELDOUT] if heldout else [FROZEN]
            for path in not_copies(self.folder, names, Path(scratch)):
                copy_file(Path(scratch, path.name), self._new(path))
        scored = f"{frozen[:, 1:].size:,} of {len(stream):,} tokens"
        return f"{FROZEN} scores {scored}, in {len(frozen):,} windows of {frozen.shape[1] - 1:,}"

    def probe(self, text: Path, steps: int, say: Callable[[str], None]) -> Path:
        """Keeps a probe that the same request made before, and refuses to replace any other."""
        tree, subject, path = Tree.as_it_stands(self.folder), self.subject, self.folder / PROBE
        name = slice_file(tree, ".npz", "held-out slice")
        heldout = read_slice(tree.verified(name), name)
        sources = read_sources(text, self._own_tokenizer(), self.column)
        stream = probe_text(np.concatenate(list(sources.values())), heldout, text, say)
        length = min(heldout.ids.shape[1], len(stream))
        ids = spread_rows(stream, PROBE_RECORDS // length, length).astype(np.int64)
        inputs = f"{tree.hashes[subject.weights.name]} {tree.hashes[name]} {steps}".encode()
        made_from, rows = hashlib.sha256(inputs + ids.tobytes()).hexdigest(), torch.from_numpy(ids)
        if not path.exists() or read_checkpoint(path, PROBE).metadata.get("made_from") != made_from:
            self._new(path)
            settings = ProbeTraining(rows=len(rows), steps=steps)
            probe, _ = train_probe(subject, rows, settings, 0, None)
            save_probe(path, probe, steps, rows, subject, heldout, made_from=made_from)
        return path

    def _own_tokenizer(self) -> Tokenizer:
        try:
            return tokenizer_for(self.subject.passes, assume=True)
        except Unsupported as error:
            cause = "does not use GPT-2's 50,257 tokens; name its tokenizer with --tokenizer"
            raise AuditError(f"{self.subject.weights.name}: {cause}") from error
