"""Adds a tokenizer, slices and a probe for a researcher who already has weights."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer

from cl33.bundle.checkpoints import read_checkpoint
from cl33.bundle.contents import find_weights, slice_file
from cl33.bundle.files import write_text
from cl33.bundle.ledger import read_ledger
from cl33.bundle.manifest import LEDGER, files_to_list, sha256
from cl33.bundle.settings import Settings
from cl33.bundle.slice_making import (
    cut_slices,
    read_sources,
    require_no_other_slices,
    spread_rows,
    write_slices,
)
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tokenizer import named_tokenizer, read_tokenizer, start_token
from cl33.bundle.tree import TOKENIZER_FILE, File, Tree
from cl33.errors import AuditError, Unsupported
from cl33.runtime.bundle import Bundle
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import tokenizer_for
from cl33.train.probe import PROBE, save_probe, train_probe
from cl33.train.recipe import ProbeTraining

PROBE_RECORDS = 500_000  # They take 1.4 GB at the published width.
# This many tokens in a row, in both the probe's text and the held-out slice, are no coincidence.
OVERLAP = 256


def _tree(folder: Path) -> Tree:
    if not folder.is_dir():
        raise AuditError(f"{folder}: no such folder")
    return Tree.as_it_stands(folder, files_to_list(folder))


def open_model(folder: Path, checkpoint: Path | None, device: str, settings: Settings) -> Subject:
    """Opens the model that is named, or else the ledger's first, or else the folder's only one."""
    tree = _tree(folder)
    if not checkpoint and (folder / LEDGER).exists():
        ledger = read_ledger(folder / LEDGER)
        if ledger.checkpoints:
            bundle = Bundle(
                folder.name, tree, ledger, folder / LEDGER, settings, pins_required=False
            )
            return bundle.subject(device=device)
    return Subject.open(File(tree, find_weights(tree, checkpoint, None)[0]), None, device, settings)


def add_tokenizer(subject: Subject, name: str) -> None:
    """Saves the tokenizer beside the checkpoint."""
    source, tokenizer = subject.weights.source, named_tokenizer(name)
    if not isinstance(source, File):
        raise AuditError(f"{subject.weights.name}: a model on the Hub has a tokenizer of its own")
    size, fits = tokenizer.get_vocab_size(), subject.model.vocab_size
    if size > fits:
        raise AuditError(f"{name}: has {size:,} tokens, and {source.name} only {fits:,}")
    file = source.sibling(TOKENIZER_FILE)
    path = source.tree.locate(file.name)
    if not path.exists():
        write_text(path, tokenizer.to_str())
    elif not tokenizer.get_vocab().items() <= read_tokenizer(path).get_vocab().items():
        raise AuditError(f"{path}: exists with other tokens; move it away to replace it")
    source.tree.hashes[file.name] = sha256(path)


def _tokenizer(subject: Subject) -> Tokenizer:
    try:
        return tokenizer_for(subject.passes, assume=True)
    except Unsupported as error:
        raise AuditError(
            f"{subject.weights.name}: does not use GPT-2's 50,257 tokens; name its tokenizer"
            " with --tokenizer"
        ) from error


def add_slices(
    folder: Path, subject: Subject, text: Path, context: int | None, column: str | None = None
) -> None:
    tokenizer = _tokenizer(subject)
    context = context or subject.model.context
    frozen, heldout = cut_slices(read_sources(text, tokenizer, column), context)
    if (start := start_token(tokenizer)) is not None:  # The model has seen no row without it.
        for rows in (frozen, *heldout.values()):
            rows[:, 0] = start
    require_no_other_slices(folder, frozen, heldout)
    write_slices(folder, frozen, heldout)


def add_trained_probe(
    folder: Path, subject: Subject, text: Path, steps: int, column: str | None = None
) -> Path:
    """Keeps a probe that the same request made before, and refuses to write over any other."""
    tree = _tree(folder)
    name = slice_file(tree, ".npz", "held-out slice")
    heldout = read_slice(tree.verified(name), name)
    stream = np.concatenate(list(read_sources(text, _tokenizer(subject), column).values()))
    if _overlaps(stream.astype(np.int32), heldout):
        raise AuditError(f"{text}: holds rows of {name}; a probe must not train on its test")
    length = min(heldout.ids.shape[1], len(stream))
    rows = torch.from_numpy(spread_rows(stream, PROBE_RECORDS // length, length).astype(np.int64))
    inputs = f"{tree.hashes[subject.weights.name]} {tree.hashes[name]} {steps}".encode()
    made_from, path = hashlib.sha256(inputs + rows.numpy().tobytes()).hexdigest(), folder / PROBE
    if not path.exists():
        probe, _ = train_probe(subject, rows, ProbeTraining(rows=len(rows), steps=steps), 0, None)
        save_probe(path, probe, steps, rows, subject, heldout, made_from=made_from)
    elif read_checkpoint(path, PROBE).metadata.get("made_from") != made_from:
        raise AuditError(f"{path}: exists; move it away to make it again")
    return path


def _overlaps(stream: np.ndarray, heldout: Slice) -> bool:
    """Whether most held-out rows occur in the stream. A few may, since boilerplate repeats."""
    text = stream.tobytes()
    return sum(row[1:OVERLAP].tobytes() in text for row in heldout.ids) > len(heldout.ids) / 2
