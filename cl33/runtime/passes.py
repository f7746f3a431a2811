"""Drives a pass over a slice: batches, progress, and the sums that it leaves behind."""

import sys
from collections.abc import Callable

import torch
from tqdm import tqdm

from cl33 import __version__
from cl33.bundle.slices import Slice
from cl33.errors import AuditError
from cl33.measure.backend import fastest_products
from cl33.measure.devices import precision, use_true_fp32
from cl33.measure.figure import Sums
from cl33.runtime.sums import RowSums
from cl33.runtime.weights import Weights

DECODING = "decoding "


class Passes:
    """All that one checkpoint has measured on one device, so that nothing is measured twice."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.sums: dict[tuple[Slice, str], RowSums] = {}
        self.failures: dict[tuple[Slice, str], Exception] = {}
        self.planned: dict[str, set[str]] = {}  # slice name → the cuts that will be asked for
        self.resumed: dict[str, list[int]] = {}  # pass → the rows that came from --resume
        self.notes: dict[str, None] = {}

    def of(self, rows: Slice, work: str) -> RowSums:
        """`work` is a cut, after DECODING if it is the probe's."""
        if (rows, work) not in self.sums:
            weights, folder = self.weights, self.weights.settings.resume
            key = {}
            if folder:
                use_true_fp32()
                key = weights.fingerprint(with_probe=work.startswith(DECODING)) | precision()
                key |= {"ids": rows.sha256, "shape": str(rows.ids.shape), "work": work}
                key |= {"cl33": __version__, "torch": torch.__version__}
                key |= {"device": str(weights.device)}
            self.sums[rows, work] = sums = RowSums(len(rows.ids), folder, key)
            if sums.reused:
                what = f"{weights.name} on {rows.name}, {work}"
                self.resumed[f"{what}, {weights.device}"] = sorted(sums.done)
                self.notes[f"{what}: {sums.reused} of {sums.rows} rows come from --resume"] = None
        return self.sums[rows, work]

    def run(
        self, rows: Slice, missing: set[int], label: str, step: Callable[[list[int]], None]
    ) -> None:
        """Calls `step` on each batch of the missing rows. A batch that does not fit is halved."""
        todo, device = sorted(missing), self.weights.device
        size = self.weights.batch_rows(rows.ids.shape[1])
        live = sys.stderr.isatty()
        progress = tqdm(
            total=len(todo),
            desc=ascii(f"{self.weights.name} on {rows.name}: {label}")[1:-1],
            unit="row",
            delay=2 if live else 15,
            mininterval=0.5 if live else 30,
            leave=not live,
        )
        use_true_fp32()
        with progress, torch.no_grad(), fastest_products() as products:
            while todo:
                try:
                    step(todo[:size])
                except torch.OutOfMemoryError as error:
                    if size == 1:
                        raise AuditError(f"{device}: one row does not fit in memory") from error
                    size //= 2
                    continue
                progress.update(len(todo[:size]))
                todo = todo[size:]
        if products.gave_way:
            self.notes[products.gave_way] = None

    def table(self, rows: Slice, work: str, measure: Callable[[list[int]], Sums]) -> Sums:
        """(rows, values), from `measure` on each batch of the rows that are not done yet."""
        sums = self.of(rows, work)
        if missing := sums.missing():
            if work.startswith(DECODING):
                _ = self.weights.probe  # bound outside the pass, whose back end would disguise it
            self.run(rows, missing, work, lambda batch: sums.add(batch, measure(batch)))
        return sums.table()
