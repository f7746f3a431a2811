"""Trains the language model on next-token loss, and on nothing else."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cl33.bundle.checkpoints import save_checkpoint
from cl33.bundle.files import write_text
from cl33.bundle.tokenizer import separator
from cl33.bundle.tree import TOKENIZER_FILE, File, Tree
from cl33.models import designs
from cl33.models.lm import OperatorLM
from cl33.models.plain import PlainLM
from cl33.runtime.subject import Subject
from cl33.train.corpus import Corpus, shuffled_rows
from cl33.train.loop import fit, step_seed
from cl33.train.recipe import LMRecipe, Recipe
from cl33.train.sampled_softmax import SampledSoftmax
from cl33.train.state import origin

CHECKPOINT = "lm.pt"

Model = OperatorLM | PlainLM


def train_lm(
    recipe: Recipe,
    corpus: Corpus,
    device: torch.device,
    state_file: Path,
    after_step: Callable[[Model, int], None] = lambda *_: None,
) -> tuple[Model, float]:
    """Returns the model after the recipe's last step, and the seconds of training."""
    torch.manual_seed(recipe.seed)
    model = designs.build(recipe.design, recipe.model).to(device)
    return model, fit_lm(model, recipe, corpus, state_file, partial(after_step, model))


def fit_lm(
    model: Model,
    recipe: LMRecipe,
    corpus: Corpus,
    state_file: Path,
    after_step: Callable[[int], None] = lambda _: None,
) -> float:
    """Trains in place. Every model gets the same text and sampled negatives from one recipe."""
    counts = corpus.token_counts(recipe.model.vocab_size)
    phases = recipe.lm.phases
    losses = {phase.negatives: SampledSoftmax(counts, phase.negatives) for phase in phases}
    plan = [(index, done) for index, phase in enumerate(phases) for done in range(phase.steps)]

    def loss_at(step: int) -> Tensor:
        index, done = plan[step]
        phase = phases[index]
        order = step_seed(recipe.seed, index)
        rows = shuffled_rows(corpus.train, done * phase.rows, phase.rows, phase.context + 1, order)
        rows = rows.to(model.embedding.device)
        features = model.read(model.emit(rows[:, :-1])).flatten(0, 1)
        targets, seed = rows[:, 1:].flatten(), step_seed(recipe.seed, step)
        return losses[phase.negatives](features, model.head_weight, model.head_bias, targets, seed)

    vocab_size = recipe.model.vocab_size
    return fit(model, loss_at, len(plan), vocab_size, recipe.lm, state_file, after_step)


def write_lm(path: Path, model: Model, recipe: LMRecipe, corpus: Corpus, step: int) -> None:
    sizes = [phase.rows * phase.context for phase in recipe.lm.phases for _ in range(phase.steps)]
    design = designs.STORED_DESIGNS[type(model).__name__]
    extras: dict[str, object] = {
        "tokens": sum(sizes[:step]),
        "training": origin(design, recipe, corpus),
    }
    if corpus.tokenizer is not None:  # If tokenizer.json is lost, GPT-2's must not be assumed.
        extras |= {"tokenizer": "its own", "eos_token_id": separator(corpus.tokenizer)}
    save_checkpoint(path, model, recipe.model, step, **extras)


def save_lm(path: Path, model: Model, recipe: LMRecipe, corpus: Corpus, device: str) -> Subject:
    """Saves a trained model and opens it again, so that figures come from the stored weights."""
    write_lm(path, model, recipe, corpus, recipe.lm.steps)
    if corpus.tokenizer is not None:
        write_text(path.with_name(TOKENIZER_FILE), corpus.tokenizer.to_str())
    return Subject.open(File(Tree.as_it_stands(path.parent, [path.name]), path.name), None, device)
