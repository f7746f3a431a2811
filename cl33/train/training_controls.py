"""`cl33 controls`: trains each design from each seed on equal budgets, and scores it."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor

from cl33.bundle.files import read_toml
from cl33.bundle.manifest import sha256
from cl33.bundle.slice_making import spread_rows
from cl33.cuts import NATIVE
from cl33.errors import AuditError
from cl33.measure.backend import fastest_products
from cl33.measure.devices import available_device, batch_rows, device_name, use_true_fp32
from cl33.measure.protocol import OperatorModel
from cl33.measure.scoring import Scorer
from cl33.model import designs
from cl33.report.training_results import Control, Run, TrainingControls
from cl33.train.corpus import Corpus
from cl33.train.lm import fit_lm
from cl33.train.recipe import ControlsRecipe


def compare_designs(
    recipe_path: Path,
    device: str = "cpu",
    work: Path | None = None,
    say: Callable[[str], None] = print,
) -> TrainingControls:
    """`work` keeps downloads and resumable state. Run again after a kill, and it carries on."""
    recipe, work = read_toml(recipe_path, ControlsRecipe), work or user_cache_path("cl33")
    digest, where = sha256(recipe_path), available_device(device)
    use_true_fp32()
    corpus = Corpus.build(recipe, recipe_path.parent, work / "packages")
    heldout = _heldout_rows(recipe, corpus)
    work.mkdir(parents=True, exist_ok=True)
    controls: dict[str, Control] = {}
    for seed in range(recipe.seed, recipe.seed + recipe.seeds):
        seeded = recipe.model_copy(update={"seed": seed})
        inputs = corpus.digest() + seeded.model_dump_json(include={"seed", "model", "lm"})
        stem = hashlib.sha256(inputs.encode()).hexdigest()[:16]
        for name, design in recipe.designs.items():
            torch.manual_seed(seed)
            model = designs.build(design, recipe.model).to(where)
            seconds = fit_lm(model, seeded, corpus, work / f"{design}-{stem}.pt")
            pinned = _perplexity(model, heldout, "scan_pinned") if design == "whole" else None
            run = Run(
                seed=seed,
                perplexity=_perplexity(model, heldout, NATIVE),
                scan_pinned_perplexity=pinned,
                minutes=round(seconds / 60, 1),
            )
            empty = Control(design=design, parameters=designs.count_parameters(model), runs=[])
            controls.setdefault(name, empty).runs.append(run)
            say(f"{name}, seed {seed}: perplexity {run.perplexity:.2f}, {run.minutes} min")
    return TrainingControls(
        recipe_sha256=digest,
        training_text_sha256=corpus.digest(),
        training_tokens=sum(phase.steps * phase.rows * phase.context for phase in recipe.lm.phases),
        heldout_tokens=heldout[:, 1:].numel(),
        torch=torch.__version__,
        device=device_name(where),
        controls=controls,
    )


def _heldout_rows(recipe: ControlsRecipe, corpus: Corpus) -> Tensor:
    length, splits = recipe.model.context + 1, corpus.splits.values()
    rows = np.concatenate(
        [spread_rows(one.held_out, recipe.heldout_rows, length) for one in splits]
    )
    if not len(rows):
        raise AuditError(f"the sources have too little held-out text for a row of {length} ids")
    return torch.from_numpy(rows.astype(np.int64))


def _perplexity(model: OperatorModel, ids: Tensor, cut: str) -> float:
    device = model.embedding.device
    scorer, total = Scorer(model, ids, device), 0.0
    with fastest_products():
        for batch in torch.arange(len(ids)).split(batch_rows(device, ids.shape[1])):
            nats = scorer.nats(batch.tolist(), [cut])[cut]
            if isinstance(nats, Exception):
                raise nats
            total += nats.sum()
    return round(float(np.exp(total / ids[:, 1:].numel())), 3)
