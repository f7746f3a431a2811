"""The work that is timed, on one batch of rows: each job done our way and the plain way."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from cl33.bench import plain
from cl33.cuts import INNER_CUTS, NATIVE
from cl33.measure.backend import fastest_products
from cl33.measure.decoding import SUMS, decode_rows
from cl33.measure.figure import Sums
from cl33.measure.scoring import Scorer
from cl33.models.own import OwnBinding
from cl33.runtime.subject import Subject

GRID = [NATIVE, "ops_off", *INNER_CUTS]
SAME_BACK_END = "plain, same back end"
Work = Callable[[], Any]


class Jobs:
    def __init__(self, subject: Subject, rows: int) -> None:
        self.subject, self.model, self.probe = subject, subject.model, subject.probe
        shape, random = (rows, self.model.context + 1), torch.Generator().manual_seed(0)
        self.ids = torch.randint(self.model.vocab_size, shape, generator=random).to(subject.device)
        self.text = self.ids[:, :-1].contiguous()
        self.scorer = Scorer(self.model, self.ids, subject.device)
        self.products = fastest_products()

    def ways(self) -> dict[str, dict[str, Work]]:
        """Returns the work of each job, by the name of each way of doing it."""
        plain_heldout = partial(plain.decode, self.subject, self.text)
        found: dict[str, dict[str, Work]] = {
            "grid": {"plain": self.plain_grid, "ours": self.our_grid},
            "heldout": {"plain": plain_heldout, "ours": self.our_heldout},
        }
        for ways in found.values():
            ways[SAME_BACK_END] = partial(self._on_our_back_end, ways["plain"])
        return found

    def _on_our_back_end(self, work: Work) -> Any:
        with self.products:
            return work()

    def our_grid(self) -> list[float]:
        with self.products:
            results = self.scorer.nats(list(range(len(self.ids))), GRID)
        totals = []
        for cut in GRID:
            if isinstance(nats := results[cut], Exception):
                raise nats
            totals.append(float(nats.sum()))
        return totals

    def plain_grid(self) -> list[float]:
        """Foreign code is timed on five of its own uncut passes, which our hooks cannot slow."""
        own = isinstance(self.subject.weights.binding, OwnBinding)
        return [plain.score(self.model, self.ids, cut if own else NATIVE) for cut in GRID]

    def our_heldout(self) -> Sums:
        with self.products:
            return decode_rows(self.probe, self.subject.weights.probe.emit(self.text), self.text)

    def grid_gap(self) -> float:
        """Returns the largest gap between the two ways under any cut, in nats a token."""
        truth = [plain.score(self.model, self.ids, cut) for cut in GRID]
        return float(np.abs(np.subtract(self.our_grid(), truth)).max() / self.text.numel())

    def heldout_gap(self) -> tuple[float, bool]:
        """Returns the two ways' gap in nats a position, and whether their hits agree but for ties.

        Random ids are never hits, so the targets are the probe's own 1st, 2nd, 5th and 6th choices.
        """
        probe, emit, *_ = self.subject.weights.probe
        logits = probe.head(probe.read(emit(self.text).captured().flatten(0, 1)))
        ranks = torch.tensor([0, 1, 4, 5]).repeat(len(logits))[: len(logits)].to(logits.device)
        targets = logits.topk(6).indices.gather(1, ranks[:, None]).view_as(self.text)
        with self.products:
            sums = decode_rows(probe, emit(self.text), targets).sum(0)
        ours = dict(zip(SUMS, sums, strict=False))
        same = all(
            ours[f"top{top}_sure"] <= int((ranks < top).sum()) <= ours[f"top{top}_possible"]
            for top in (1, 5)
        )
        return abs(ours["nats"] - plain.nats(logits, targets)) / len(logits), same
