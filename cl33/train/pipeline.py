"""`cl33 train`: from a recipe to a folder with a checkpoint, a probe and two slices."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path

from cl33.bundle.checkpoints import save_checkpoint
from cl33.bundle.files import copy_file
from cl33.bundle.slice_making import FROZEN, HELDOUT, cut_slices, spread_rows, write_slices
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import File, Tree
from cl33.errors import AuditError, first_line
from cl33.measure.devices import available_device, use_true_fp32
from cl33.runtime.subject import Subject
from cl33.train.corpus import Corpus
from cl33.train.lm import train_lm
from cl33.train.probe import PROBE, save_probe, train_probe
from cl33.train.recipe import Recipe, read_recipe
from cl33.train.state import state_files

CHECKPOINT = "lm.pt"
TUNING_ROWS = 4  # from each source


def train(
    recipe_path: Path,
    folder: Path,
    device: str = "cpu",
    work: Path | None = None,
    replace: bool = False,
    say: Callable[[str], None] = print,
) -> None:
    """`work` keeps downloads and resumable state. Run again after a kill, and it carries on."""
    recipe, work = read_recipe(recipe_path), work or user_cache_path("cl33")
    names = (CHECKPOINT, PROBE, FROZEN, HELDOUT)
    if not replace and (taken := [name for name in names if (folder / name).exists()]):
        raise AuditError(f"{folder / taken[0]}: exists; pass --replace to train over it")
    available_device(device)
    use_true_fp32()
    corpus = Corpus.build(recipe, recipe_path.parent, work / "packages")
    for name, split in corpus.splits.items():
        sizes = f"{len(split.train):,} to train on, {len(split.tuning):,} to tune on"
        say(f"{name}: {sizes}, {len(split.held_out):,} held out")
    streams = {name: split.held_out for name, split in corpus.splits.items()}
    slices = cut_slices(streams, recipe.model.context, recipe.slices.frozen, recipe.slices.heldout)
    try:
        lm_state, probe_state = state_files(recipe, corpus, work)
        # Everything is made beside the state, and enters the folder only when all of it is there.
        staging = probe_state.with_suffix("")
        for path in (staging, folder):
            path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AuditError(f"{error.filename}: {first_line(error)}") from error
    write_slices(staging, *slices)

    model, seconds = train_lm(recipe, corpus, torch.device(device), lm_state)
    steps = sum(phase.steps for phase in recipe.lm.phases)
    tokens = sum(phase.steps * phase.rows * phase.context for phase in recipe.lm.phases)
    save_checkpoint(staging / CHECKPOINT, model, recipe.model, steps, tokens=tokens)
    subject = Subject.open(File(Tree.as_it_stands(staging, [CHECKPOINT]), CHECKPOINT), None, device)
    size = subject.checkpoint.parameters
    say(f"LM: {size:,} parameters, {tokens:,} tokens, {seconds / 60:.1f} min")
    say(_tuning_perplexity(subject, recipe, corpus))

    rows = corpus.training_rows(0, recipe.probe.rows, recipe.model.context, recipe.seed)
    probe, seconds = train_probe(subject, rows, recipe.probe, recipe.seed, probe_state)
    heldout = read_slice(staging / HELDOUT, HELDOUT)
    save_probe(staging / PROBE, probe, recipe.probe.steps, rows, subject, heldout)
    say(f"probe: {rows.numel():,} records, {seconds / 60:.1f} min")
    for name in names:
        copy_file(staging / name, folder / name)


def _tuning_perplexity(subject: Subject, recipe: Recipe, corpus: Corpus) -> str:
    """The one figure to choose a recipe by. The frozen slices are never looked at here."""
    length = recipe.model.context + 1
    rows = [spread_rows(split.tuning, TUNING_ROWS, length) for split in corpus.splits.values()]
    ids = np.concatenate(rows).astype(np.int32)
    if not len(ids):
        return "the tuning split is too short to score"
    perplexity = subject.on(Slice("the tuning split", ids)).score().perplexity
    return f"native perplexity on the tuning split: {perplexity:.2f}"
