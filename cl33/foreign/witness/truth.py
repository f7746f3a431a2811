"""The ground truth for a binding: what each of the two scripts computes on a small sample."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from cl33.bundle.slices import Slice
from cl33.bundle.tree import File
from cl33.errors import AuditError, Unsupported
from cl33.foreign.witness.code import BOTTLENECK_SCRIPT, READOUT_SCRIPT, Code
from cl33.foreign.witness.following import follow, samples
from cl33.foreign.witness.observer import Batch, LossObserver, next_token_losses
from cl33.foreign.witness.printout import read_figure, shows
from cl33.foreign.witness.probe_calls import ProbeRecorder, Value

# A binding is accepted if its losses are this close to the script's, in mean nats per token.
AGREEMENT = 1e-4
COMPARED_BATCHES = 4
SEARCHED_ROWS = 6

Pass = Callable[[Tensor], Tensor]


@dataclass
class Truth:
    """The script's losses. A condition is one way of scoring every batch, such as ops-off."""

    sample: Slice
    losses: dict[Batch, list[Tensor]]  # sorted, for each condition
    output: str

    @property
    def ids(self) -> Tensor:
        return torch.from_numpy(self.sample.ids).long()

    def conditions(self, figure: str) -> list[int]:
        """Returns those that the printed figure could come from, the lowest loss first."""
        columns = zip(*self.losses.values(), strict=True)
        nats = [float(torch.cat(losses).mean()) for losses in columns]
        found = sorted(range(len(nats)), key=nats.__getitem__)
        with suppress(Unsupported):
            low, high = read_figure(self.output, figure).span

            def is_printed(loss: float) -> bool:
                perplexity = math.exp(min(loss, 700))
                read = any(low <= form <= high for form in (perplexity, loss, loss / math.log(2)))
                return read or shows(self.output, perplexity)

            return [condition for condition in found if is_printed(nats[condition])]
        return found

    def gap(self, logits_of: Pass, conditions: list[int], device: torch.device) -> float:
        """Returns the mean difference from the nearest of these conditions, in nats a token."""
        gaps = torch.zeros(len(conditions), dtype=torch.float64)
        for batch, theirs in list(self.losses.items())[:COMPARED_BATCHES]:
            rows = self.ids[list(batch.rows)]
            logits = logits_of(rows[:, : batch.length].to(device))
            ours = next_token_losses(logits, rows[:, 1:]).sort().values
            found = torch.stack([(ours - theirs[one]).abs().mean() for one in conditions])
            gaps = gaps.maximum(found.nan_to_num(math.inf))
            if gaps.min() > AGREEMENT:
                break
        return float(gaps.min())

    def __str__(self) -> str:
        positions = sum(len(losses[0]) for losses in list(self.losses.values())[:COMPARED_BATCHES])
        return f"{positions:,} sample positions"


def observe(code: Code, file: File) -> Truth:
    """Lets the script run to its end, on the smallest sample that it accepts."""
    causes = []
    for sample in samples(file.tree, ".npy"):
        observer = LossObserver(torch.from_numpy(sample.ids).long())
        run = follow(code.reimported(), BOTTLENECK_SCRIPT, [file], sample, observer)
        observer.finish_batch()
        if not observer.losses or (run.failure and max(map(len, observer.losses.values())) < 2):
            causes.append(run.failure or "it computed no loss from the slice's ids")
            continue
        # A warm-up or a demonstration may have scored something shorter, or in fewer ways.
        rank = {batch: (len(losses), batch.length) for batch, losses in observer.losses.items()}
        kept = {one: observer.losses[one] for one in rank if rank[one] == max(rank.values())}
        for batch, losses in kept.items():
            if not torch.cat(losses).isfinite().all():
                raise AuditError(f"{BOTTLENECK_SCRIPT} computes losses that are not finite")
            if len(losses) < 2:
                raise AuditError(f"{BOTTLENECK_SCRIPT} computes the same losses with ops off")
            if any(len(one) != observer.targets(batch).numel() for one in losses):
                raise AuditError(f"{BOTTLENECK_SCRIPT} does not score each position once")
        return Truth(sample, kept, run.output)
    raise AuditError(f"{BOTTLENECK_SCRIPT} could not be followed ({causes[0]})")


@dataclass
class ProbeTruth:
    sample: Slice
    recorder: ProbeRecorder
    output: str

    def alignments(self) -> Iterator[tuple[Value, Tensor, slice]]:
        """Yields logits, a row that they may belong to, and the positions of both to compare."""
        for logits, batches in self.recorder.scored:
            rows = list(dict.fromkeys((row, one.length) for one in batches for row in one.rows))
            for row, length in dict.fromkeys(rows[::-1][:SEARCHED_ROWS] + rows[:SEARCHED_ROWS]):
                count = min(length, logits.tensor.shape[:-1].numel())
                for part in (slice(-count, None), slice(count)):
                    yield logits, self.recorder.ids[row : row + 1, :length], part

    @torch.no_grad()
    def gap(self, decode: Pass) -> float:
        """Decodes the whole sample, and returns the mean difference from the script's losses.

        It is zero where the script's logits could not be matched with positions for certain.
        """
        if self.recorder.stop_at_first:
            return 0.0
        losses, rates = [], []
        for row in self.recorder.ids.split(1):
            logits = decode(row)
            losses.append(next_token_losses(logits, row))
            rates.append(float((logits.argmax(-1).cpu() == row).double().mean()))
        top1 = sum(rates) / len(rates)
        with suppress(Unsupported):
            low, high = read_figure(self.output, "top1", self.sample.source_names).span
            is_near = low - 0.01 <= top1 <= high + 0.01
            if not is_near and not any(shows(self.output, rate) for rate in (top1, *rates)):
                raise AuditError(f"{READOUT_SCRIPT} prints another rate than its predictions give")
        gaps = (torch.stack(losses) - self.recorder.scores[..., 2]).abs()
        return float(gaps.nanmean().nan_to_num(0)) if self.recorder.in_step else 0.0


def observe_probe(code: Code, files: list[File]) -> ProbeTruth:
    """If the script takes nothing but the whole slice, it is stopped at its first predictions."""
    causes = []
    for sample in samples(files[0].tree, ".npz"):
        ids = torch.from_numpy(sample.ids).long()
        recorder = ProbeRecorder(ids, stop_at_first=sample.name in files[0].tree.hashes)
        run = follow(code.reimported(), READOUT_SCRIPT, files, sample, recorder)
        if not recorder.scored:
            causes.append(run.failure or "it ranked no logits for the slice's ids")
            continue
        used = {id(one.tensor) for logits, _ in recorder.scored for one in logits.history()}
        for load in run.loads:
            for key in (key for key, one in load.missing_parameters.items() if id(one) in used):
                raise AuditError(f"there is no {key}, a parameter that reaches the probe's logits")
        return ProbeTruth(sample, recorder, run.output)
    raise AuditError(f"{READOUT_SCRIPT} could not be followed ({causes[0]})")
