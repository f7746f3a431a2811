"""Reading each position's token back from its record. Every position is scored, with no shift."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cl33.errors import AuditError, Unsupported
from cl33.measure.figure import Figure, Sums
from cl33.measure.protocol import Decoder
from cl33.measure.scoring import AGREEMENT
from cl33.measure.tiles import Scan, columns, scan_vocabulary
from cl33.record import Record

# A position whose token and closest rival have logits this near may count either way: another fp32
# kernel tips some of a record's floats over a float16 boundary, which moves logits by about this.
TIE_MARGIN = 1e-3
# But not if more than this share of positions tie: a probe that says nothing ties everywhere.
MAX_TIED_SHARE = 1e-3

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
# The tiled head is held against whole logits on so many positions.
CHECKED_POSITIONS = 64


@torch.no_grad()
def decode_rows(probe: Decoder, record: Record, ids: Tensor, tiled: bool = True) -> Sums:
    """A record and its ids, (rows, time) → (rows, len(SUMS) + time)."""
    features, targets = probe.read(record.captured().flatten(0, 1)), ids.flatten()
    head, features = (probe.head, features) if tiled else (columns, probe.head(features))
    scan = scan_vocabulary(head, features, targets, probe.vocab_size, top=6)
    measures = torch.stack([scan.losses, *_hits(scan, targets, 1), *_hits(scan, targets, 5)], 1)
    sums = measures.unflatten(0, ids.shape).sum(1)
    first_nats, predictions = scan.losses.view_as(ids)[:, :1], scan.top_tokens[:, 0].view_as(ids)
    return torch.cat([sums, first_nats, predictions], 1).cpu().numpy()


class Reader:
    """Decodes with the tiled head once that has matched whole logits, and else with those."""

    def __init__(self, probe: Decoder) -> None:
        self.probe = probe
        self.tiled: bool | None = None

    def __call__(self, record: Record, ids: Tensor) -> Sums:
        if self.tiled is None:
            start = (slice(1), slice(CHECKED_POSITIONS))
            sample = Record(*(stream[start] for stream in record)), ids[start]
            tiled, whole = (decode_rows(self.probe, *sample, way)[0, 0] for way in (True, False))
            self.tiled = bool(abs(tiled - whole) <= AGREEMENT * ids[start].numel())
        return decode_rows(self.probe, record, ids, self.tiled)


def _hits(scan: Scan, targets: Tensor, top: int) -> list[Tensor]:
    hit = (scan.top_tokens[:, :top] == targets[:, None]).any(1)
    rival = torch.where(hit, scan.top_logits[:, top], scan.top_logits[:, top - 1])
    tied = (scan.target_logits - rival).abs() <= TIE_MARGIN
    poison = scan.losses * 0  # the argmax of NaNs is a token like any other
    return [hit + poison, (hit & ~tied) + poison, (hit | tied) + poison]


@dataclass(frozen=True)
class Decoding:
    rows: Sums  # from `decode_rows`
    ids: NDArray[np.integer]
    sources: NDArray[np.str_] | None = None  # of each row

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
        return Figure.pooled(self._sums("nats") / np.log(2), self._counts, "bits")

    @property
    def nats_after_first(self) -> Sums:
        """For each row, over the positions that a language model can score too."""
        return self._sums("nats") - self._sums("first_nats")

    def of_source(self, name: str) -> "Decoding":
        if self.sources is None or name not in self.sources:
            known = "none" if self.sources is None else ", ".join(np.unique(self.sources))
            raise AuditError(f"the slice has no rows from {name}; its sources are: {known}")
        chosen = self.sources == name
        return Decoding(self.rows[chosen], self.ids[chosen], self.sources[chosen])

    def top1_among(self, positions: NDArray[np.bool_]) -> Figure:
        if not positions.any():
            raise Unsupported("the slice has no such token")
        return self.rate((self.predictions == self.ids) & positions, positions.sum(1))

    def rate(self, hits: NDArray[np.bool_ | np.int64], counts: Sums | None = None) -> Figure:
        """The share of `hits`, (rows, time), or NaN if the decoding behind them was not finite."""
        sums = hits.sum(1) + 0 * self._sums("nats")
        return Figure.pooled(sums, self._counts if counts is None else counts, "rate")

    @property
    def _counts(self) -> Sums:
        return np.full(len(self.ids), float(self.ids.shape[1]))

    def _sums(self, name: str) -> Sums:
        return self.rows[:, SUMS.index(name)]

    def _accuracy(self, name: str) -> Figure:
        sure, possible = self._sums(f"{name}_sure").sum(), self._sums(f"{name}_possible").sum()
        few_ties = possible - sure <= max(1, MAX_TIED_SHARE * self.positions)
        reach = (float(sure / self.positions), float(possible / self.positions))
        figure = Figure.pooled(self._sums(name), self._counts, "rate", reach if few_ties else None)
        figure.grain = 1 / self.positions
        return figure
