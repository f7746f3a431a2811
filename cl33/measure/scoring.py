"""Next-token loss under any cuts. Every figure comes from the model's own `forward`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from cl33.cuts import INNER_CUTS, NATIVE, cut_named
from cl33.errors import Unsupported
from cl33.measure.assumptions import SAME_RESULT
from cl33.measure.edits import Edits
from cl33.measure.exponentials import SharedExponentials
from cl33.measure.figure import Figure, Sums
from cl33.measure.logits import Logits, logits_of
from cl33.measure.module_cuts import ModuleCuts
from cl33.measure.protocol import OperatorModel, model_logits, recorded_pass
from cl33.measure.replay import Replay
from cl33.measure.structure import other_text, swap_gaps
from cl33.record import Edit, Record

# The swap test is planned like a cut, because it shares the native pass and its batches.
SWAP = "swap"


@dataclass(frozen=True)
class Score:
    nats: Sums  # The sum for each row.
    counts: Sums

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def perplexity(self) -> Figure:
        return Figure.pooled(self.nats, self.counts, "perplexity")

    @property
    def bits(self) -> Figure:
        """Cross-entropy in bits a token."""
        return Figure.pooled(self.nats / np.log(2), self.counts, "bits")


class Scorer:
    """Scores rows of `ids`, (N, T + 1): position t predicts id t + 1, so [a, b, c] scores b and c.

    Shorter rows are padded on the right with any id, and masked by `lengths`, their number of ids.
    `modules` is what the names in a cut of a module are relative to.
    """

    def __init__(
        self,
        model: OperatorModel,
        ids: Tensor,
        device: torch.device,
        lengths: Tensor | None = None,
        modules: nn.Module | None = None,
    ) -> None:
        self.model, self.ids, self.device = model, ids, device
        self.counts = torch.full((len(ids),), ids.shape[1] - 1) if lengths is None else lengths - 1
        self.edits = Edits(lambda rows: model.emit(self._rows(rows)[:, :-1]), len(ids))
        self.module_cuts = ModuleCuts(
            nn.Module() if modules is None else modules,
            lambda row: model_logits(model, self._rows([row])[:, :-1]),
            len(ids),
            ids.shape[1] - 1,
        )

    def _rows(self, rows: list[int]) -> Tensor:
        return self.ids[rows].to(self.device, torch.int64)

    @torch.no_grad()
    def nats(self, rows: list[int], cuts: list[str]) -> dict[str, Sums | Exception]:
        """Returns each cut's summed loss for each row, or the error that stopped that cut alone.

        For SWAP it returns each row's largest change in a logit, and the position of that.
        """
        ids = self._rows(rows)
        blocks = getattr(self.model, "emitter_blocks", ()) if len(cuts) > 1 else ()
        batch = _Batch(self.model, ids[:, :-1].contiguous(), Replay(blocks))
        scored = torch.arange(ids.shape[1] - 1) < self.counts[rows, None]
        results: dict[str, Sums | Exception] = {}
        with SharedExponentials():
            # The cuts of the record come first, because the others need the record that they saw.
            for cut in sorted(cuts, key=lambda cut: cut == SWAP or cut in INNER_CUTS):
                try:
                    if cut == SWAP:
                        results[cut] = self._swap(batch, rows)
                        continue
                    losses = self._logits(batch, cut, rows).losses(ids[:, 1:])
                    results[cut] = torch.where(scored, losses.cpu(), 0).sum(1).numpy()
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # It is raised again to whoever asks for this cut.
                    results[cut] = error
        return results

    def _logits(self, batch: "_Batch", name: str, rows: list[int]) -> Logits:
        if not (cut := cut_named(name)).module:
            return batch.logits(name, self.edits.of(name, rows))
        with self.module_cuts.applied(cut):
            return model_logits(self.model, batch.text)

    def _swap(self, batch: "_Batch", rows: list[int]) -> Sums:
        other = other_text(self.ids[:, :-1], rows, self.model.vocab_size).to(self.device)
        gaps = swap_gaps(self.model, batch.text, other, batch.native, batch.record)
        return torch.stack(list(gaps.max(1)), 1).double().cpu().numpy()


class _Batch:
    """The passes over one batch. What several cuts need is computed once."""

    def __init__(self, model: OperatorModel, text: Tensor, replay: Replay) -> None:
        self.model, self.text, self.replay = model, text, replay

    @cached_property
    def native(self) -> Logits:
        with self.replay.active():
            return model_logits(self.model, self.text)

    @cached_property
    def record(self) -> Record:
        with self.replay.active():
            return self.model.emit(self.text)

    def logits(self, cut: str, edit: Edit | None) -> Logits:
        if cut == NATIVE:
            return self.native
        if edit:
            with self.replay.active():
                logits, self.record = recorded_pass(self.model, self.text, edit)
            return logits
        # `forward` takes no inner cut, so the readout must run alone, and must match it uncut.
        if (gap := self._readout_gap) > SAME_RESULT:
            raise Unsupported(
                f"{cut} needs the readout alone, whose logits differ from forward's by {gap:.2g}"
            )
        logits = self._read(cut)
        if torch.equal(logits.features, self._uncut.features):
            raise Unsupported(f"{cut} changes nothing in this model, which may not implement it")
        return logits

    @cached_property
    def _uncut(self) -> Logits:
        return self._read(None)

    @cached_property
    def _readout_gap(self) -> float:
        return float(self.native.gaps(self._uncut).nan_to_num(torch.inf).max())

    def _read(self, cut: str | None) -> Logits:
        model = self.model
        features = model.read(Record(*(stream.clone() for stream in self.record)), cut)
        return logits_of(lambda: model.head(features), self.text.numel(), model.vocab_size)
