"""`cl33 train`: from a recipe to a folder with a checkpoint, a probe and two slices."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path

from cl33.bundle.files import write_text
from cl33.bundle.slice_making import FROZEN, HELDOUT, cut_slices, spread_rows, write_slices
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import CONFIG_FILE, STEPS, TOKENIZER_FILE
from cl33.errors import AuditError, first_line
from cl33.measure.devices import available_device, use_true_fp32
from cl33.runtime.subject import Subject
from cl33.train import staging
from cl33.train.corpus import Corpus
from cl33.train.lm import CHECKPOINT, Model, save_lm, train_lm, write_lm
from cl33.train.probe import PROBE, save_probe, train_probe
from cl33.train.recipe import Recipe, read_recipe
from cl33.train.state import state_files

FILES = (CHECKPOINT, PROBE, FROZEN, HELDOUT)
SAFE_FILES = ("model.safetensors", "probe.safetensors", FROZEN, HELDOUT, CONFIG_FILE)
TUNING_ROWS = 4  # So many are scored from each source.


def train(
    recipe_path: Path,
    folder: Path,
    device: str = "cpu",
    work: Path | None = None,
    replace: bool = False,
    say: Callable[[str], None] = print,
    *,
    recipe: Recipe | None = None,
    save_every: int | None = None,
    safetensors: bool = False,
) -> None:
    """`work` keeps downloads and resumable state, so a killed run carries on when called again.

    `recipe` stands in for the one at `recipe_path`, whose folder it is still relative to.
    """
    recipe, work = recipe or read_recipe(recipe_path), work or user_cache_path("cl33")
    names = [*(SAFE_FILES if safetensors else FILES), *[TOKENIZER_FILE] * bool(recipe.tokenizer)]
    lm_name, probe_name, suffix = names[0], names[1], Path(names[0]).suffix
    steps = range(save_every, recipe.lm.steps, save_every) if save_every else ()
    on_the_way = {step: f"{STEPS}/step-{step:06}{suffix}" for step in steps}
    names += on_the_way.values()
    # What an earlier training left here would be taken for a part of this one.
    earlier = [
        *FILES,
        *SAFE_FILES[:2],
        *(f"{STEPS}/{one.name}" for one in folder.glob(f"{STEPS}/step-*")),
    ]
    earlier += [TOKENIZER_FILE] * any((folder / name).exists() for name in earlier)

    def protect_folder(staged: list[Path]) -> None:
        if not replace:
            cure = "pass --replace to train over it"
            staging.refuse_to_overwrite(folder, [*names, *earlier], staged, cure)

    protect_folder(list(work.glob("probe-*")))  # Tokenising takes a while, so refuse before it.
    available_device(device)
    use_true_fp32()
    corpus = Corpus.build(recipe, recipe_path.parent, work / "packages")
    recipe = corpus.fitted(recipe)
    for name, split in corpus.splits.items():
        sizes = f"{len(split.train):,} to train on, {len(split.tuning):,} to tune on"
        say(f"{name}: {sizes}, {len(split.held_out):,} held out")
    streams = {name: split.held_out for name, split in corpus.splits.items()}
    slices = cut_slices(streams, recipe.model.context, recipe.slices.frozen, recipe.slices.heldout)
    try:
        lm_state, probe_state = state_files(
            recipe, corpus, work, f"{save_every}{suffix}" if save_every else ""
        )
        staged = staging.folder_of(probe_state)
        protect_folder([staged])
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AuditError(f"{error.filename}: {first_line(error)}") from error
    write_slices(staged, *slices)

    # These are kept with the resumable state, which cannot make them again.
    kept = staging.folder_of(lm_state) if on_the_way else staged

    def keep(model: Model, step: int) -> None:
        if step in on_the_way:
            (kept / STEPS).mkdir(exist_ok=True)
            write_lm(kept / on_the_way[step], model, recipe, corpus, step)

    model, seconds = train_lm(recipe, corpus, torch.device(device), lm_state, keep)
    subject = save_lm(staged / lm_name, model, recipe, corpus, device)
    if safetensors:
        write_text(staged / CONFIG_FILE, json.dumps(subject.checkpoint.config, indent=1) + "\n")
    staging.copy_out(kept, staged, on_the_way.values())
    size = subject.checkpoint.parameters
    say(f"LM: {size:,} parameters, {recipe.lm.tokens:,} tokens, {seconds / 60:.1f} min")
    say(_tuning_perplexity(subject, recipe, corpus))

    rows = corpus.training_rows(0, recipe.probe.rows, recipe.model.context, recipe.seed)
    probe, seconds = train_probe(subject, rows, recipe.probe, recipe.seed, probe_state)
    heldout = read_slice(staged / HELDOUT, HELDOUT)
    save_probe(staged / probe_name, probe, recipe.probe.steps, rows, subject, heldout)
    say(f"probe: {rows.numel():,} records, {seconds / 60:.1f} min")
    staging.copy_out(staged, folder, names)
    for name in set(earlier) - set(names) if replace else ():
        (folder / name).unlink(missing_ok=True)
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
