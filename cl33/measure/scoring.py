"""Next-token loss, with and without cuts."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cl33.cuts import NATIVE, SWAP, cut_named
from cl33.errors import Unsupported
from cl33.measure.assumptions import SAME_RESULT
from cl33.measure.edits import Edits, ModuleCuts
from cl33.measure.figure import Figure, Sums
from cl33.measure.logits import Logits, logits_of
from cl33.measure.protocol import OperatorModel, model_logits, recorded_pass
from cl33.measure.structure import other_text, swap_gaps
from cl33.oplm.record import Record


@dataclass(frozen=True)
class Score:
    nats: Sums  # Each row's summed loss.
    counts: Sums  # Each row's number of scored tokens.
    caution: str = ""

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def perplexity(self) -> Figure:
        return Figure.pooled(self.nats, self.counts, "perplexity").with_caution(self.caution)

    def bits_per_byte(self, text_bytes: NDArray[np.number]) -> Figure:
        """`text_bytes` is the UTF-8 length of the text that each row scores."""
        return Figure.pooled(self.nats / np.log(2), text_bytes.astype(np.float64), "bits")


class Scorer:
    """Scores rows of `ids`, (N, T + 1): position t predicts id t + 1, so [a, b, c] scores b and c.

    A cut such as zero:MODULE names a submodule of `modules`.
    """

    def __init__(
        self,
        model: OperatorModel,
        ids: Tensor,
        device: torch.device,
        modules: nn.Module | None = None,
    ) -> None:
        self.model, self.ids, self.device = model, ids, device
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
        """Returns each cut's summed loss for each row, or the error that stopped that cut.

        For SWAP it returns each row's largest change in a logit, and the position of that change.
        """
        ids = self._rows(rows)
        batch = _Batch(self.model, ids[:, :-1].contiguous())
        results: dict[str, Sums | Exception] = {}
        with getattr(self.model, "emitting_once", nullcontext)(batch.text):
            # Edits of the record go first, because the other cuts reuse the record that they saw.
            for cut in sorted(cuts, key=lambda cut: cut == SWAP or cut_named(cut).edit == "inner"):
                try:
                    if cut == SWAP:
                        results[cut] = self._swap(batch, rows)
                        continue
                    logits = self._logits(batch, cut, rows)
                    if cut_named(cut).edit == "inner":
                        batch.require_effect(cut, logits)
                    results[cut] = logits.losses(ids[:, 1:]).sum(1).cpu().numpy()
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # It is raised later, when this cut is requested.
                    results[cut] = error
        return results

    def logits(self, cut: str, text: Tensor) -> Logits:
        """Runs any text, (1, time), under a cut. Means and donor rows come from `ids`."""
        return self._logits(_Batch(self.model, text), cut, [0])

    def _logits(self, batch: "_Batch", name: str, rows: list[int]) -> Logits:
        if name == NATIVE:
            return batch.native
        if (cut := cut_named(name)).module:
            # The module may be part of the emitter, so this pass must not share the emitter's run.
            with self.module_cuts.applied(cut):
                return model_logits(self.model, batch.text.clone())
        if edit := self.edits.of(name, rows):
            logits, batch.record = recorded_pass(self.model, batch.text, edit)
            return logits
        return batch.inner_cut(name)

    def _swap(self, batch: "_Batch", rows: list[int]) -> Sums:
        other = other_text(self.ids[:, :-1], rows, self.model.vocab_size).to(self.device)
        gaps = swap_gaps(self.model, batch.text, other, batch.native, batch.record)
        return torch.stack(list(gaps.max(1)), 1).double().cpu().numpy()


class _Batch:
    """Caches what several cuts need of one batch."""

    def __init__(self, model: OperatorModel, text: Tensor) -> None:
        self.model, self.text = model, text

    @cached_property
    def native(self) -> Logits:
        return model_logits(self.model, self.text)

    @cached_property
    def record(self) -> Record:
        return self.model.emit(self.text)

    def inner_cut(self, cut: str) -> Logits:
        """`forward` takes no inner cut, so the readout runs alone. Uncut, the two must agree."""
        if (gap := self._readout_gap) > SAME_RESULT:
            raise Unsupported(
                f"{cut} needs the readout alone, whose logits differ from forward's by {gap:.2g}"
            )
        return self._read(cut)

    def require_effect(self, cut: str, logits: Logits) -> None:
        """Refuses an inner cut that the model ignores."""
        if torch.equal(logits.features, self._uncut.features):
            raise Unsupported(f"{cut} changes nothing in this model, which may not implement it")

    @cached_property
    def _uncut(self) -> Logits:
        return self._read(None)

    @cached_property
    def _readout_gap(self) -> float:
        return float(self.native.gaps(self._uncut).nan_to_num(torch.inf).max())

    def _read(self, cut: str | None) -> Logits:
        model, positions = self.model, self.text.numel()
        return logits_of(
            lambda: model.head(model.read(self.record.clone(), cut)), positions, model.vocab_size
        )
