"""Cuts slices and trains a probe for a researcher who already has weights."""

import hashlib
from pathlib import Path

import numpy as np
import torch

from cl33.bundle.checkpoints import read_checkpoint
from cl33.bundle.contents import find_weights, slice_file
from cl33.bundle.manifest import files_to_list
from cl33.bundle.settings import Settings
from cl33.bundle.slice_making import (
    cut_slices,
    read_sources,
    require_no_other_slices,
    spread_rows,
    write_slices,
)
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import File, Tree
from cl33.errors import AuditError, Unsupported
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import require_gpt2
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
    tree = _tree(folder)
    subject = Subject.open(
        File(tree, find_weights(tree, checkpoint, None)[0]), None, device, settings
    )
    try:
        require_gpt2(subject.passes, assume=True)
    except Unsupported as error:
        raise AuditError(
            f"{subject.weights.name}: text is cut with GPT-2's 50,257 tokens, which this model"
            " does not use; put slices of your own ids in the folder"
        ) from error
    return subject


def add_slices(folder: Path, text: Path, context: int) -> None:
    slices = cut_slices(read_sources(text), context)
    require_no_other_slices(folder, *slices)
    write_slices(folder, *slices)


def add_trained_probe(folder: Path, subject: Subject, text: Path, steps: int) -> Path:
    """Keeps a probe that the same request made before, and refuses to write over any other."""
    tree = _tree(folder)
    name = slice_file(tree, ".npz", "held-out slice")
    heldout = read_slice(tree.verified(name), name)
    stream = np.concatenate(list(read_sources(text).values()))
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
    return sum(row[:OVERLAP].tobytes() in text for row in heldout.ids) > len(heldout.ids) / 2
