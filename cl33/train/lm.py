"""Trains the language model on next-token loss, and on nothing else."""

from pathlib import Path

import torch
from torch import Tensor

from cl33.model.lm import OperatorLM
from cl33.model.plain import PlainLM
from cl33.train.corpus import Corpus
from cl33.train.loop import fit, step_seed
from cl33.train.recipe import LMRecipe
from cl33.train.sampled_softmax import SampledSoftmax


def train_lm(
    recipe: LMRecipe, corpus: Corpus, device: torch.device, state_file: Path
) -> tuple[OperatorLM, float]:
    """The model after the recipe's last step, and the seconds that took."""
    torch.manual_seed(recipe.seed)
    model = OperatorLM(recipe.model).to(device)
    return model, fit_lm(model, recipe, corpus, state_file)


def fit_lm(
    model: OperatorLM | PlainLM, recipe: LMRecipe, corpus: Corpus, state_file: Path
) -> float:
    """The order of the text and the negatives hang on the recipe alone, not on the model."""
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
