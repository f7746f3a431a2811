"""`cl33 tasks`: trains each model of a recipe's toy tasks from each seed, and scores it."""

import hashlib
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from platformdirs import user_cache_path
from torch import Tensor

from cl33.bundle.checkpoints import ARCHITECTURE, save_checkpoint
from cl33.bundle.files import read_toml, replacing, validate
from cl33.bundle.manifest import sha256
from cl33.bundle.slices import Slice
from cl33.bundle.tree import File, Tree
from cl33.cuts import INNER_CUTS
from cl33.errors import AuditError
from cl33.measure.devices import available_device, device_name, use_true_fp32
from cl33.models import designs
from cl33.models.config import MEMORY_CUTS, LMConfig
from cl33.runtime.subject import Subject
from cl33.studies import task_data
from cl33.studies.task_files import (
    AnyTask,
    Lookback,
    Navigation,
    Recall,
    Task,
    TaskModel,
    TaskRecipe,
    TaskResults,
    TaskRun,
)
from cl33.text.slice_making import FROZEN
from cl33.train import staging
from cl33.train.destination import CHECKPOINT
from cl33.train.loop import fit, step_seed

# Training draws its seeds from `step_seed`, which gives only 32 bits, so this one is unseen.
TEST_SEED = 1 << 40
FROZEN_ROWS = 24


def run_tasks(
    recipe_path: Path,
    device: str = "cpu",
    work: Path | None = None,
    say: Callable[[str], None] = print,
    save: Path | None = None,
) -> TaskResults:
    """`work` keeps resumable state. `save` gets the first navigation model and a slice of walks."""
    recipe, where = read_toml(recipe_path, TaskRecipe), available_device(device)
    tasks = {kind: task for kind, task in recipe if isinstance(task, AnyTask)}
    if not tasks:
        raise AuditError(f"{recipe_path}: it has no [navigation], [recall] or [lookback]")
    if save and not recipe.navigation:
        raise AuditError(f"{recipe_path}: it has no [navigation], so --save has nothing to keep")
    use_true_fp32()
    found: dict[str, Any] = {kind: {} for kind in tasks}  # By task, then by model.
    for kind, task in tasks.items():
        for seed, name in product(range(recipe.seeds), task.models):
            key = hashlib.sha256(_settings(task, name, seed).encode()).hexdigest()[:16]
            state = (work or user_cache_path("cl33")) / f"{kind}-{key}.pt"
            subject, seconds = _trained(task, name, seed, state, device, recipe_path)
            with torch.no_grad():
                scores = _scores(subject, task)
            if save and isinstance(task, Navigation) and not found[kind]:
                _ship(staging.folder_of(state), save, task)
            run = TaskRun(seed=seed, minutes=round(seconds / 60, 1), **scores)
            empty = TaskModel(parameters=subject.checkpoint.parameters, runs=[])
            found[kind].setdefault(name, empty).runs.append(run)
            say(f"{kind}, {name}, seed {seed}: {run.model_dump_json(exclude={'seed'})}")
    return TaskResults(
        recipe_sha256=sha256(recipe_path),
        torch=torch.__version__,
        device=device_name(where),
        **found,
    )


def _settings(task: Task, name: str, seed: int) -> str:
    """Returns the settings that one training run depends on, as a cache key."""
    unrelated = {"models", "test_rows", "test_moves", "test_gaps"}
    return f"{task.model_dump_json(exclude=unrelated)} {task.models[name]} {seed}"


def _trained(
    task: AnyTask, name: str, seed: int, state: Path, device: str, origin: Path
) -> tuple[Subject, float]:
    """Returns the model as it was stored, and the seconds of its training."""
    design, settings = task.models[name].design, task.model | (task.models[name].model_extra or {})
    if isinstance(task, Navigation):
        settings |= {
            "vocab_size": task_data.NAVIGATION_VOCABULARY,
            "visible_ids": len(task_data.MOVES),
        }
    elif isinstance(task, Lookback):
        settings |= {"vocab_size": task.steps_back}
    config = validate(LMConfig, {"vocab_size": task_data.RECALL_VOCABULARY} | settings, origin)
    torch.manual_seed(seed)
    model = designs.build(design, config).to(device)

    def loss_at(step: int) -> Tensor:
        ids, targets = (part.to(device) for part in _batch(task, step_seed(seed, step)))
        return F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())

    folder = staging.folder_of(state)
    with torch.enable_grad():
        seconds = fit(model, loss_at, task.steps, config.vocab_size, task, state)
    save_checkpoint(folder / CHECKPOINT, model, config, task.steps)
    return Subject.open(
        File(Tree.as_it_stands(folder, [CHECKPOINT]), CHECKPOINT), None, device
    ), seconds


def _batch(task: AnyTask, seed: int) -> tuple[Tensor, Tensor]:
    if isinstance(task, Navigation):
        ids = task_data.walks(task.rows, task.moves, seed)
        return ids[:, :-1], ids[:, 1:]
    if isinstance(task, Lookback):
        return task_data.lookback_rows(task.rows, task.steps_back, seed)
    random = np.random.default_rng([seed, 1])
    return task_data.recall_rows(
        task.rows, random.choice(task.pairs), random.choice(task.gaps), seed
    )


def _scores(subject: Subject, task: AnyTask) -> dict[str, Any]:
    """A memory is cut at the hardest case that training had."""
    if isinstance(task, Navigation):
        return _navigation_scores(subject, task)
    if isinstance(task, Recall):
        hardest = task_data.recall_rows(task.test_rows, max(task.pairs), max(task.gaps), TEST_SEED)
        cases = {
            f"{pairs},{gap}": task_data.recall_rows(task.test_rows, pairs, gap, TEST_SEED)
            for pairs, gap in product(task.pairs, task.test_gaps)
        }
    else:
        hardest = task_data.lookback_rows(task.test_rows, task.steps_back, TEST_SEED)
        cases = {str(task.steps_back): hardest}

    def accuracy(rows: tuple[Tensor, Tensor], cut: str | None = None) -> float:
        model, (ids, targets) = subject.model, (part.to(subject.device) for part in rows)
        hits = model.head(model.read(model.emit(ids), cut)).argmax(-1) == targets
        return round(float(hits[targets != task_data.UNSCORED].double().mean()), 4)

    cuts = [cut for cut, key in MEMORY_CUTS.items() if subject.checkpoint.config[key]]
    return {
        "accuracy": {name: accuracy(rows) for name, rows in cases.items()},
        "accuracy_when_cut": {cut: accuracy(hardest, cut) for cut in cuts},
    }


def _navigation_scores(subject: Subject, task: Navigation) -> dict[str, Any]:
    """Scores the place that is named after the last move, and runs the grid of §3.2."""
    ids = task_data.walks(task.test_rows, max(task.test_moves), TEST_SEED).to(subject.device)
    by_place = subject.model.forward(ids[:, :-1]).unflatten(-1, (-1, len(task_data.MOVES)))
    hits = by_place.logsumexp(-1).argmax(-1) == ids[:, 1:] // len(task_data.MOVES)
    accuracy = {
        str(moves): round(float(hits[:, moves - 1].double().mean()), 4) for moves in task.test_moves
    }
    subject = subject.on(Slice("walks", _frozen_walks(task)))
    has_scan = subject.checkpoint.config[ARCHITECTURE] == "OperatorLM"
    ratios = {cut: round(float(subject.ratio(cut)), 3) for cut in INNER_CUTS if has_scan}
    return {"accuracy": accuracy, "ratios": ratios}


def _frozen_walks(task: Navigation) -> Any:
    return task_data.walks(FROZEN_ROWS, task.moves, TEST_SEED).numpy().astype(np.int32)


def _ship(staged: Path, folder: Path, task: Navigation) -> None:
    with replacing(staged / FROZEN) as scratch:
        np.save(scratch, _frozen_walks(task))
    staging.refuse_to_overwrite(folder, (CHECKPOINT, FROZEN), [staged], "save into another folder")
    staging.copy_out(staged, folder, (CHECKPOINT, FROZEN))
