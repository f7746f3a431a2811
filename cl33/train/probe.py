"""Trains the probe on a frozen model's records of training text."""

from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from cl33.model.config import ProbeConfig
from cl33.model.lm import OperatorLM
from cl33.model.probe import Probe
from cl33.train.corpus import Corpus
from cl33.train.loop import fit, step_seed
from cl33.train.recipe import Recipe
from cl33.train.sampled_softmax import SampledSoftmax


@torch.no_grad()
def capture(model: OperatorLM, rows: Tensor, device: torch.device) -> Tensor:
    """(rows, time) ids → (rows × time, record width) in float16, on the CPU."""
    width = model.emit(rows[:1, :1].to(device)).captured().shape[-1]
    records = torch.empty(*rows.shape, width, dtype=torch.float16)
    for start in tqdm(range(0, len(rows), 4), "records", mininterval=2.0):
        records[start : start + 4] = model.emit(rows[start : start + 4].to(device)).captured()
    return records.flatten(0, 1)


def train_probe(
    recipe: Recipe, corpus: Corpus, model: OperatorLM, device: torch.device, state_file: Path
) -> tuple[Probe, float]:
    settings, vocab_size = recipe.probe, recipe.model.vocab_size
    rows = corpus.training_rows(0, settings.rows, recipe.model.context, recipe.seed)
    records, tokens = capture(model, rows, device), rows.flatten()
    sample = records[:: max(1, len(records) // 50_000)].float()
    mean, spread = sample.mean(0).to(device), sample.std(0).clamp(min=1e-2).to(device)

    torch.manual_seed(recipe.seed)
    config = ProbeConfig(
        record_width=records.shape[1],
        hidden=settings.hidden,
        rank=settings.rank,
        vocab_size=vocab_size,
    )
    probe = Probe(config).to(device)
    loss = SampledSoftmax(corpus.token_counts(vocab_size), settings.negatives)

    def loss_at(step: int) -> Tensor:
        seed = step_seed(recipe.seed, step)
        random = torch.Generator().manual_seed(seed + 1)
        chosen = torch.randint(len(records), (settings.positions,), generator=random)
        features = probe.read((records[chosen].to(device) - mean) / spread)
        targets = tokens[chosen].to(device)
        return loss(features, probe.output.weight, probe.output.bias, targets, seed)

    seconds = fit(probe, loss_at, settings.steps, vocab_size, settings, state_file)
    with torch.no_grad():  # fold the standardising into the first layer: a probe reads raw records
        probe.hidden.weight /= spread
        probe.hidden.bias -= probe.hidden.weight @ mean
    return probe, seconds
