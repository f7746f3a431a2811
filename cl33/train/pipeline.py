"""`cl33 train`: from a recipe to a folder with a checkpoint, a probe and two slices."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path

from cl33.bundle.slice_making import FROZEN, HELDOUT, cut_slices, spread_rows, write_slices
from cl33.bundle.slices import Slice, read_slice
from cl33.errors import AuditError, first_line
from cl33.measure.devices import available_device, use_true_fp32
from cl33.runtime.subject import Subject
from cl33.train import staging
from cl33.train.corpus import Corpus
from cl33.train.lm import CHECKPOINT, save_lm, train_lm
from cl33.train.probe import PROBE, save_probe, train_probe
from cl33.train.recipe import Recipe, read_recipe
from cl33.train.state import state_files

FILES = (CHECKPOINT, PROBE, FROZEN, HELDOUT)
TUNING_ROWS = 4  # So many are scored from each source.


def train(
    recipe_path: Path,
    folder: Path,
    device: str = "cpu",
    work: Path | None = None,
    replace: bool = False,
    say: Callable[[str], None] = print,
) -> None:
    """`work` keeps downloads and resumable state, so a killed run carries on when called again."""
    recipe, work = read_recipe(recipe_path), work or user_cache_path("cl33")

    def protect_folder(staged: list[Path]) -> None:
        if not replace:
            staging.refuse_to_overwrite(folder, FILES, staged, "pass --replace to train over it")

    protect_folder(list(work.glob("probe-*")))  # Tokenising takes a while, so refuse before it.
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
        staged = staging.folder_of(probe_state)
        protect_folder([staged])
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AuditError(f"{error.filename}: {first_line(error)}") from error
    write_slices(staged, *slices)

    model, seconds = train_lm(recipe, corpus, torch.device(device), lm_state)
    subject = save_lm(staged, model, recipe, device)
    size = subject.checkpoint.parameters
    say(f"LM: {size:,} parameters, {recipe.lm.tokens:,} tokens, {seconds / 60:.1f} min")
    say(_tuning_perplexity(subject, recipe, corpus))

    rows = corpus.training_rows(0, recipe.probe.rows, recipe.model.context, recipe.seed)
    probe, seconds = train_probe(subject, rows, recipe.probe, recipe.seed, probe_state)
    heldout = read_slice(staged / HELDOUT, HELDOUT)
    save_probe(staged / PROBE, probe, recipe.probe.steps, rows, subject, heldout)
    say(f"probe: {rows.numel():,} records, {seconds / 60:.1f} min")
    staging.copy_out(staged, folder, FILES)
    subject.weights.unload()  # Windows cannot remove a file that is still mapped.
    shutil.rmtree(staged, ignore_errors=True)


def _tuning_perplexity(subject: Subject, recipe: Recipe, corpus: Corpus) -> str:
    """This is the figure to choose a recipe by, so that the frozen slice stays unseen."""
    length = recipe.model.context + 1
    rows = [spread_rows(split.tuning, TUNING_ROWS, length) for split in corpus.splits.values()]
    ids = np.concatenate(rows).astype(np.int32)
    if not len(ids):
        return "the tuning split is too short to score"
    perplexity = subject.on(Slice("the tuning split", ids)).score().perplexity
    return f"native perplexity on the tuning split: {perplexity:.2f}"
