"""Trains the language model on next-token loss, and on nothing else."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path

import torch
from torch import Tensor

from cl33.bundle.checkpoints import save_checkpoint
from cl33.bundle.files import write_text
from cl33.bundle.tree import TOKENIZER_FILE, File, Tree
from cl33.measure.pinning import padded, read_pinned
from cl33.models import designs
from cl33.models.designs import OperatorLM
from cl33.models.plain import PlainLM
from cl33.runtime.subject import Subject
from cl33.text.chat import Encoded
from cl33.text.tokenizer import separator
from cl33.train.corpus import Corpus, shuffled_rows
from cl33.train.loop import fit, step_seed
from cl33.train.recipe import LMRecipe, Recipe
from cl33.train.sampled_softmax import SampledSoftmax
from cl33.train.start import load_grown
from cl33.train.state import origin

Model = OperatorLM | PlainLM


def train_lm(
    recipe: Recipe,
    corpus: Corpus,
    device: torch.device,
    state_file: Path,
    after_step: Callable[[Model, int], None] = lambda *_: None,
    weights: Mapping[str, Tensor] | None = None,
    batches: Sequence[Sequence[Encoded]] = (),
) -> tuple[Model, float]:
    """Trains from `weights`, or from scratch. Returns the model and the seconds of training."""
    torch.manual_seed(recipe.seed)
    model = designs.build(recipe.design, recipe.model).to(device)
    if weights:
        load_grown(model, weights)
    return model, fit_lm(model, recipe, corpus, state_file, partial(after_step, model), batches)


def fit_lm(
    model: Model,
    recipe: LMRecipe,
    corpus: Corpus,
    state_file: Path,
    after_step: Callable[[int], None] = lambda _: None,
    batches: Sequence[Sequence[Encoded]] = (),
) -> float:
    """Trains in place. Every model gets the same text and sampled negatives from one recipe.

    `batches` has each step's conversations. Their answers' tokens count as the text's do.
    """
    vocab_size, phases = recipe.model.vocab_size, recipe.lm.phases
    counts = corpus.token_counts(vocab_size)
    if batches:  # The answers get as much say as the text in which tokens are sampled as negatives.
        said = [
            id_ for batch in batches for one in batch for id_ in compress(one.ids, one.is_answer)
        ]
        weight = max(1.0, len(corpus.text) / len(said))
        counts = counts + weight * torch.tensor(said).bincount(minlength=vocab_size)
    losses = {phase.negatives: SampledSoftmax(counts, phase.negatives) for phase in phases}
    plan = [(index, done) for index, phase in enumerate(phases) for done in range(phase.steps)]

    def on_text(index: int, done: int) -> tuple[Tensor, Tensor]:
        phase, order = phases[index], step_seed(recipe.seed, index)
        rows = shuffled_rows(corpus.text, done * phase.rows, phase.rows, phase.context + 1, order)
        rows = rows.to(model.embedding.device)
        return model.read(model.emit(rows[:, :-1])).flatten(0, 1), rows[:, 1:].flatten()

    def loss_at(step: int) -> Tensor:
        index, done = plan[step]
        parts = [on_text(index, done)] if len(corpus.text) or not batches else []
        parts += [on_answers(model, batches[step])] if batches else []
        features, targets = (torch.cat(part) for part in zip(*parts, strict=True))
        loss, seed = losses[phases[index].negatives], step_seed(recipe.seed, step)
        head = model.network.get_output_embeddings()
        return loss(features, head.weight, head.bias, targets, seed)

    return fit(model, loss_at, len(plan), vocab_size, recipe.lm, state_file, after_step)


def on_answers(model: Model, batch: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
    """Returns the features (n, width) that predict the answers' tokens, and those tokens (n,)."""
    personas, rows, masks = zip(*batch, strict=True)
    device = model.embedding.device
    ids, is_answer = padded(rows, device), padded(masks, device)[:, 1:].bool()
    return read_pinned(model, personas, ids[:, :-1])[is_answer], ids[:, 1:][is_answer]


def write_lm(
    path: Path, model: Model, recipe: LMRecipe, corpus: Corpus, step: int, **extras: object
) -> None:
    extras["training"] = origin(designs.STORED_DESIGNS[type(model).__name__], recipe, corpus)
    if corpus.tokenizer is not None:  # If tokenizer.json is lost, GPT-2's must not be assumed.
        extras |= {"tokenizer": "its own", "eos_token_id": separator(corpus.tokenizer)}
    config = recipe.model.model_copy(update={"vocab_size": model.vocab_size})
    save_checkpoint(path, model, config, step, **extras)


def save_lm(path: Path, model: Model, recipe: LMRecipe, corpus: Corpus, device: str) -> Subject:
    """Saves a model after the recipe's `lm` stage, and opens it again."""
    write_lm(path, model, recipe, corpus, recipe.lm.steps, tokens=recipe.lm.tokens)
    return reopened(path, corpus, device)


def reopened(path: Path, corpus: Corpus, device: str) -> Subject:
    """Opens a new checkpoint with its tokenizer, so that figures come from the stored weights."""
    if corpus.tokenizer is not None:
        write_text(path.with_name(TOKENIZER_FILE), corpus.tokenizer.to_str())
    return Subject.open(File(Tree.as_it_stands(path.parent, [path.name]), path.name), None, device)
