"""Scores the probe, which predicts each position's own token from its record."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cl33.errors import AuditError, Unsupported
from cl33.measure.figure import Figure, Sums, nan_unless_finite
from cl33.measure.logits import Logits, logits_of
from cl33.measure.protocol import Decoder
from cl33.measure.tiles import Scan
from cl33.oplm.record import Record

# A target within this of its closest rival's logit is a tie. The record is rounded to float16, so
# another fp32 kernel can flip that rounding, which moves the probe's logits by about this much.
TIE_MARGIN = 1e-3
# Above this share, ties are not allowed for, because a constant probe would tie everywhere.
MAX_TIED_SHARE = 1e-3

# The name of a pass that decodes is this, and then the name of its cut.
DECODING = "decoding "
# A decoded row is these sums, and then its predicted ids.
SUMS = (
    "nats",
    "top1",
    "top1_sure",
    "top1_possible",
    "top5",
    "top5_sure",
    "top5_possible",
    "first_nats",
)


def probe_logits(probe: Decoder, record: Record) -> Logits:
    captured = record.captured().flatten(0, 1)
    return logits_of(lambda: probe.head(probe.read(captured)), len(captured), probe.vocab_size)


@torch.no_grad()
def decode_rows(probe: Decoder, record: Record, ids: Tensor) -> Sums:
    """Decodes a record and scores it against its ids, (rows, time) → (rows, len(SUMS) + time)."""
    scores = position_scores(probe_logits(probe, record), ids.flatten())
    return row_sums(scores.unflatten(0, ids.shape))


def position_scores(logits: Logits, targets: Tensor) -> Tensor:
    """Returns each position's loss, its hits as SUMS lists them, and its prediction."""
    scan = logits.scan(targets, top=6)
    hits = [*_hits(scan, targets, 1), *_hits(scan, targets, 5)]
    return torch.stack([scan.losses, *hits, scan.top_tokens[:, 0].double()], 1)


def row_sums(scores: Tensor) -> Sums:
    """Takes `position_scores` as (rows, time, scores)."""
    return torch.cat([scores[..., :-1].sum(1), scores[:, :1, 0], scores[..., -1]], 1).cpu().numpy()


def _hits(scan: Scan, targets: Tensor, top: int) -> list[Tensor]:
    """Returns three top-k indicators for each position: a hit, a clear hit, and a hit or a tie."""
    hit = (scan.top_tokens[:, :top] == targets[:, None]).any(1)
    rival = torch.where(hit, scan.top_logits[:, top], scan.top_logits[:, top - 1])
    tied = (scan.target_logits - rival).abs() <= TIE_MARGIN
    poison = nan_unless_finite(scan.losses)  # The argmax of NaNs is a token like any other.
    return [hit + poison, (hit & ~tied) + poison, (hit | tied) + poison]


@dataclass(frozen=True)
class Decoding:
    rows: Sums  # What `decode_rows` returned.
    ids: NDArray[np.integer]
    sources: NDArray[np.str_] | None = None  # The source of each row.
    caution: str = ""  # What a reader of any of its figures should know.

    @property
    def positions(self) -> int:
        return int(self.ids.size)

    @property
    def predictions(self) -> NDArray[np.int64]:
        return self.rows[:, len(SUMS) :].astype(np.int64)

    @property
    def top1(self) -> Figure:
        return self._accuracy("top1")

    @property
    def top5(self) -> Figure:
        return self._accuracy("top5")

    @property
    def ce_bits(self) -> Figure:
        nats = self._sums("nats")
        return Figure.pooled(nats / np.log(2), self._counts, "bits").with_caution(self.caution)

    @property
    def nats_after_first(self) -> Sums:
        """Each row's loss without its first position, which a language model cannot score."""
        return self._sums("nats") - self._sums("first_nats")

    def of_source(self, name: str) -> "Decoding":
        if self.sources is None or name not in self.sources:
            known = "none" if self.sources is None else ", ".join(np.unique(self.sources))
            raise AuditError(f"the slice has no rows from {name}; its sources are: {known}")
        chosen = self.sources == name
        return Decoding(self.rows[chosen], self.ids[chosen], self.sources[chosen], self.caution)

    def top1_among(self, positions: NDArray[np.bool_]) -> Figure:
        if not positions.any():
            raise Unsupported("the slice has no such token")
        return self.rate((self.predictions == self.ids) & positions, positions.sum(1))

    def rate(self, hits: NDArray[np.bool_ | np.int64], counts: Sums | None = None) -> Figure:
        """Returns the share of `hits`, (rows, time), or NaN if their decoding was not finite."""
        sums = hits.sum(1) + nan_unless_finite(self._sums("nats"))
        return Figure.pooled(sums, self._counts if counts is None else counts, "rate")

    @property
    def _counts(self) -> Sums:
        return np.full(len(self.ids), float(self.ids.shape[1]))

    def _sums(self, name: str) -> Sums:
        return self.rows[:, SUMS.index(name)]

    def _accuracy(self, name: str) -> Figure:
        """The figure's span runs from counting every tie as a miss to counting each as a hit."""
        sure, possible = self._sums(f"{name}_sure").sum(), self._sums(f"{name}_possible").sum()
        few_ties = possible - sure <= max(1, MAX_TIED_SHARE * self.positions)
        span = (float(sure / self.positions), float(possible / self.positions))
        figure = Figure.pooled(self._sums(name), self._counts, "rate", span if few_ties else None)
        figure.grain = 1 / self.positions
        return figure.with_caution(self.caution)
