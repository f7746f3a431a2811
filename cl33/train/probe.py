"""Trains a probe on a frozen model's records, for our model or a foreign one."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from cl33.bundle.checkpoints import save_checkpoint
from cl33.bundle.overlap import without_shared_runs
from cl33.bundle.slices import Ids, Slice
from cl33.bundle.tree import File, Tree
from cl33.errors import AuditError
from cl33.models.config import ProbeConfig
from cl33.oplm.probe import Probe
from cl33.progress import progress
from cl33.runtime.subject import Subject
from cl33.train.destination import PROBE
from cl33.train.loop import fit, step_seed
from cl33.train.recipe import ProbeTraining
from cl33.train.sampled_softmax import SampledSoftmax

CAPTURE_TOKENS = 4096


def probe_text(stream: Ids, heldout: Slice, origin: object, say: Callable[[str], None]) -> Ids:
    """Removes the text of the held-out rows, so that a probe never trains on its test set."""
    kept = without_shared_runs(stream, heldout)
    if len(kept) < len(stream):
        amount = f"{len(stream) - len(kept):,} of {len(stream):,} tokens"
        cause = f"{origin}: {amount} overlap the held-out rows of {heldout.name}"
        if len(kept) < 2:
            raise AuditError(f"{cause}; a probe must not train on its test, so give other text")
        say(f"{cause}, and are left out of the probe's training")
    return kept


@torch.no_grad()
def capture(subject: Subject, rows: Tensor) -> Tensor:
    """Maps ids (rows, time) to records (rows × time, record width), in float16 on the CPU."""
    model, size = subject.model, max(1, CAPTURE_TOKENS // rows.shape[1])
    width = model.emit(rows[:1, :2].to(subject.device)).captured().shape[-1]
    records = torch.empty(*rows.shape, width, dtype=torch.float16)
    for start in progress("records", "batch", range(0, len(rows), size)):
        batch = rows[start : start + size].to(subject.device)
        records[start : start + size] = model.emit(batch).captured()
    return records.flatten(0, 1)


def train_probe(
    subject: Subject, rows: Tensor, settings: ProbeTraining, seed: int, state_file: Path | None
) -> tuple[Probe, float]:
    """Returns the probe after the last step, and the seconds of training."""
    device, vocab_size = subject.device, subject.model.vocab_size
    records, tokens = capture(subject, rows), rows.flatten()
    sample = records[:: max(1, len(records) // 50_000)].float()
    # Inputs are standardised. The floor on the standard deviation keeps the folded weights within
    # float16's precision. It is relative to the mean, because models' scales differ widely.
    floor = (sample.mean(0).abs() / 100).clamp(min=1e-4)
    mean, spread = sample.mean(0).to(device), sample.std(0).maximum(floor).to(device)

    torch.manual_seed(seed)
    config = ProbeConfig(
        record_width=records.shape[1],
        hidden=settings.hidden,
        rank=settings.rank,
        vocab_size=vocab_size,
    )
    probe = Probe(config).to(device)
    loss = SampledSoftmax(tokens.bincount(minlength=vocab_size), settings.negatives)

    def loss_at(step: int) -> Tensor:
        draw = step_seed(seed, step)
        random = torch.Generator().manual_seed(draw + 1)
        chosen = torch.randint(len(records), (settings.positions,), generator=random)
        features = probe.read((records[chosen].to(device) - mean) / spread)
        targets = tokens[chosen].to(device)
        return loss(features, probe.output.weight, probe.output.bias, targets, draw)

    with torch.enable_grad():  # A foreign script may have turned gradients off globally.
        seconds = fit(probe, loss_at, settings.steps, vocab_size, settings, state_file)
    with torch.no_grad():  # Folds the standardisation into the first layer.
        probe.hidden.weight /= spread
        probe.hidden.bias.sub_(probe.hidden.weight @ mean)
    return probe, seconds


def save_probe(
    path: Path,
    probe: Probe,
    steps: int,
    rows: Tensor,
    subject: Subject,
    heldout: Slice,
    **extras: str,
) -> None:
    """Also stores the tokens that the probe saw, and the scores of its float16 weights."""
    seen = rows.flatten().bincount(minlength=probe.vocab_size) > 0
    # A temporary copy is scored, so that a kill never leaves a probe without its scores.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        save_checkpoint(Path(scratch, PROBE), probe, probe.config, steps)
        scores = _scores(File(Tree.as_it_stands(Path(scratch), [PROBE]), PROBE), subject, heldout)
    save_checkpoint(path, probe, probe.config, steps, seen_tokens=seen, card=scores, **extras)


def _scores(stored: File, subject: Subject, heldout: Slice) -> dict[str, object]:
    weights = subject.weights
    reader = Subject.open(weights.source, stored, str(weights.device), weights.settings)
    decoding = reader.on(heldout).decode()
    reader.weights.unload()  # Windows cannot remove a file that is still mapped.
    rates = {name: round(decoding.of_source(name).top1, 3) for name in heldout.source_names}
    return {
        "positions": decoding.positions,
        "top1": round(decoding.top1, 4),
        "top5": round(decoding.top5, 4),
        "ce_bits": round(decoding.ce_bits, 4),
        "per_source_top1": rates,
    }
