"""Trains the language model on next-token loss, and on nothing else."""

from pathlib import Path

import torch
from torch import Tensor

from cl33.bundle.checkpoints import save_checkpoint
from cl33.bundle.tree import File, Tree
from cl33.model.lm import OperatorLM
from cl33.model.plain import PlainLM
from cl33.runtime.subject import Subject
from cl33.train.corpus import Corpus
from cl33.train.loop import fit, step_seed
from cl33.train.recipe import LMRecipe
from cl33.train.sampled_softmax import SampledSoftmax

CHECKPOINT = "lm.pt"


def train_lm(
    recipe: LMRecipe, corpus: Corpus, device: torch.device, state_file: Path
) -> tuple[OperatorLM, float]:
    """Returns the model after the recipe's last step, and the seconds of training."""
    torch.manual_seed(recipe.seed)
    model = OperatorLM(recipe.model).to(device)
    return model, fit_lm(model, recipe, corpus, state_file)


def fit_lm(
    model: OperatorLM | PlainLM, recipe: LMRecipe, corpus: Corpus, state_file: Path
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
        rows = corpus.training_rows(done * phase.rows, phase.rows, phase.context + 1, order)
        rows = rows.to(model.embedding.device)
        features = model.read(model.emit(rows[:, :-1])).flatten(0, 1)
        targets, seed = rows[:, 1:].flatten(), step_seed(recipe.seed, step)
        return losses[phase.negatives](features, model.head_weight, model.head_bias, targets, seed)

    return fit(model, loss_at, len(plan), recipe.model.vocab_size, recipe.lm, state_file)


def save_lm(folder: Path, model: OperatorLM | PlainLM, recipe: LMRecipe, device: str) -> Subject:
    """Saves a trained model and opens it again, so that figures come from the stored weights."""
    training = recipe.lm
    save_checkpoint(
        folder / CHECKPOINT, model, recipe.model, training.steps, tokens=training.tokens
    )
    return Subject.open(File(Tree.as_it_stands(folder, [CHECKPOINT]), CHECKPOINT), None, device)
