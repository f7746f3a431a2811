"""For a researcher who has weights already: slices from their held-out text, and a probe."""

from pathlib import Path

import numpy as np
import torch

from cl33.bundle.contents import find_weights, slice_file
from cl33.bundle.manifest import files_to_list
from cl33.bundle.settings import Settings
from cl33.bundle.slice_making import (
    FROZEN,
    HELDOUT,
    cut_slices,
    read_sources,
    spread_rows,
    write_slices,
)
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tokenizer import VOCABULARY
from cl33.bundle.tree import File, Tree
from cl33.errors import AuditError
from cl33.runtime.subject import Subject
from cl33.train.probe import PROBE, save_probe, train_probe
from cl33.train.recipe import ProbeTraining

PROBE_RECORDS = 500_000  # 1.4 GB at the published width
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
    if subject.model.vocab_size < VOCABULARY:
        raise AuditError(
            f"{subject.weights.name}: text is cut with GPT-2's {VOCABULARY:,} tokens, and this"
            f" model has {subject.model.vocab_size:,}; put slices of your own ids in the folder"
        )
    return subject


def _require_absent(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise AuditError(f"{path}: exists; move it away to make it again")


def add_slices(folder: Path, text: Path, context: int) -> None:
    _require_absent(folder / FROZEN, folder / HELDOUT)
    write_slices(folder, *cut_slices(read_sources(text), context))


def add_trained_probe(folder: Path, subject: Subject, text: Path, steps: int) -> Path:
    _require_absent(folder / PROBE)
    tree = _tree(folder)
    name = slice_file(tree, ".npz", "held-out slice")
    heldout = read_slice(tree.verified(name), name)
    stream = np.concatenate(list(read_sources(text).values()))
    if _overlaps(stream.astype(np.int32), heldout):
        raise AuditError(f"{text}: holds rows of {name}; a probe must not train on its test")
    length = min(heldout.ids.shape[1], len(stream))
    rows = torch.from_numpy(spread_rows(stream, PROBE_RECORDS // length, length).astype(np.int64))
    probe, _ = train_probe(subject, rows, ProbeTraining(rows=len(rows), steps=steps), 0, None)
    save_probe(folder / PROBE, probe, steps, rows, subject, heldout)
    return folder / PROBE


def _overlaps(stream: np.ndarray, heldout: Slice) -> bool:
    """Boilerplate may repeat in a row or two. Most rows repeating means the same text."""
    text = stream.tobytes()
    return sum(row[:OVERLAP].tobytes() in text for row in heldout.ids) > len(heldout.ids) / 2
