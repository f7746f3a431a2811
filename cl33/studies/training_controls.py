"""`cl33 controls`: trains each design from each seed on equal budgets, and scores it."""

from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch
from numpy.typing import NDArray
from platformdirs import user_cache_path

from cl33.bundle.files import read_toml, replacing
from cl33.bundle.manifest import sha256
from cl33.bundle.slices import Slice
from cl33.bundle.tree import TOKENIZER_FILE
from cl33.errors import AuditError
from cl33.measure.devices import available_device, device_name, use_true_fp32
from cl33.models import designs
from cl33.models.config import Design
from cl33.report.training_results import Control, Run, TrainingControls
from cl33.runtime.subject import Subject
from cl33.text.slice_making import FROZEN, spread_rows
from cl33.train import staging
from cl33.train.corpus import Corpus
from cl33.train.destination import CHECKPOINT
from cl33.train.lm import fit_lm, save_lm
from cl33.train.recipe import ControlsRecipe
from cl33.train.state import state_file

FILES = (CHECKPOINT, FROZEN)
# These cuts are recorded besides the native perplexity. The keys are fields of `Run`.
OPERATOR_CUTS = {"ops_off_perplexity": "ops_off", "mean_ablated_perplexity": "Bs_mean"}
CUTS: dict[Design, dict[str, str]] = {
    "whole": OPERATOR_CUTS | {"scan_pinned_perplexity": "scan_pinned"},
    "no_tower": OPERATOR_CUTS,
    "identity_scan": OPERATOR_CUTS,
    "plain": {},
}


def compare_designs(
    recipe_path: Path,
    device: str = "cpu",
    work: Path | None = None,
    say: Callable[[str], None] = print,
    save: Path | None = None,
) -> TrainingControls:
    """`work` keeps downloads and resumable state, so a killed run carries on when called again.

    With `save`, each run's weights and scored rows go into a subfolder of it, such as R1-seed0.
    """
    recipe, work = read_toml(recipe_path, ControlsRecipe), work or user_cache_path("cl33")
    digest, where = sha256(recipe_path), available_device(device)
    use_true_fp32()
    corpus = Corpus.build(recipe, recipe_path.parent, work / "packages")
    recipe, files = corpus.fitted(recipe), [*FILES, *[TOKENIZER_FILE] * bool(recipe.tokenizer)]
    heldout = _heldout_rows(recipe, corpus)
    controls: dict[str, Control] = {}
    for seed in range(recipe.seed, recipe.seed + recipe.seeds):
        seeded = recipe.model_copy(update={"seed": seed})
        for name, design in recipe.designs.items():
            state = state_file(design, seeded, corpus, work)
            staged = staging.folder_of(state)
            kept = save and save / f"{quote(name, safe='')}-seed{seed}"
            if kept:
                staging.refuse_to_overwrite(kept, files, [staged], "save into another folder")
            torch.manual_seed(seed)
            model = designs.build(design, recipe.model).to(where)
            seconds = fit_lm(model, seeded, corpus, state)
            subject = save_lm(staged / CHECKPOINT, model, seeded, corpus, device)
            with replacing(staged / FROZEN) as scratch:
                np.save(scratch, heldout)
            perplexities = _perplexities(subject.on(Slice("held-out rows", heldout)), CUTS[design])
            run = Run(seed=seed, minutes=round(seconds / 60, 1), **perplexities)
            if kept:
                staging.copy_out(staged, kept, files)
            empty = Control(design=design, parameters=designs.count_parameters(model), runs=[])
            controls.setdefault(name, empty).runs.append(run)
            say(f"{name}, seed {seed}: perplexity {run.perplexity:.2f}, {run.minutes} min")
    return TrainingControls(
        recipe_sha256=digest,
        training_text_sha256=corpus.digest(),
        training_tokens=recipe.lm.tokens,
        heldout_tokens=heldout[:, 1:].size,
        torch=torch.__version__,
        device=device_name(where),
        controls=controls,
    )


def _heldout_rows(recipe: ControlsRecipe, corpus: Corpus) -> NDArray[np.int32]:
    length, splits = recipe.model.context + 1, corpus.splits.values()
    rows = np.concatenate(
        [spread_rows(split.held_out, recipe.heldout_rows, length) for split in splits]
    )
    if not len(rows):
        raise AuditError(f"the sources have too little held-out text for a row of {length} ids")
    return rows.astype(np.int32)


def _perplexities(subject: Subject, cuts: dict[str, str]) -> dict[str, float]:
    subject.plan(*cuts.values())
    cuts = {"perplexity": "native"} | cuts
    return {field: round(float(subject.score(cut).perplexity), 3) for field, cut in cuts.items()}
