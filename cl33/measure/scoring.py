"""Next-token loss under any cuts, with one run of the emitter for all of them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cl33.errors import Unsupported
from cl33.measure.cuts import NATIVE, Edits
from cl33.measure.exponentials import SharedExponentials
from cl33.measure.figure import Figure, Sums
from cl33.measure.protocol import OperatorModel, forward_edited
from cl33.measure.tiles import affine_losses, columns, scan_vocabulary
from cl33.record import INNER_CUTS, Edit, Record

# The fast path must match `forward` this closely, in nats a token, on the first row that it scores.
AGREEMENT = 2e-5
# The cuts behind the claims are compared on that whole row, the controls on its first positions.
WHOLE_ROW_CUTS = (NATIVE, "ops_off")
CONTROL_POSITIONS = 64


@dataclass(frozen=True)
class Score:
    nats: Sums  # for each row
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
    """

    def __init__(
        self, model: OperatorModel, ids: Tensor, device: torch.device, lengths: Tensor | None = None
    ) -> None:
        self.model, self.ids, self.device = model, ids, device
        self.counts = torch.full((len(ids),), ids.shape[1] - 1) if lengths is None else lengths - 1
        self.edits = Edits(lambda rows: model.emit(self._rows(rows)[:, :-1]), len(ids))
        self.exponentials = SharedExponentials()
        self.matched: set[str] = set()
        self.gave_way: dict[str, str] = {}  # cut → why `forward` scores it

    def _rows(self, rows: list[int]) -> Tensor:
        return self.ids[rows].to(self.device, torch.int64)

    @torch.no_grad()
    def nats(self, rows: list[int], cuts: list[str]) -> dict[str, Sums | Exception]:
        """Each cut's summed loss for each row, or what stopped that cut alone."""
        ids = self._rows(rows)
        record = None if self.gave_way.keys() >= set(cuts) else self.model.emit(ids[:, :-1])
        scored = torch.arange(ids.shape[1] - 1) < self.counts[rows, None]
        results: dict[str, Sums | Exception] = {}
        self.exponentials.forget()
        for cut in sorted(cuts, key=lambda cut: cut != NATIVE):
            try:
                losses = self._losses(rows, ids, record, cut)
                results[cut] = torch.where(scored, losses.cpu(), 0).sum(1).numpy()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # raised again to whoever asks for this cut
                results[cut] = error
        return results

    def _losses(self, rows: list[int], ids: Tensor, record: Record | None, cut: str) -> Tensor:
        if cut in INNER_CUTS:
            return self._inner_losses(rows, ids, record, cut)
        if record is not None and cut not in self.gave_way:
            edit = self.edits.of(cut, rows)
            try:
                losses = self._fast(edit(record) if edit else record, ids[:, 1:])
            except Unsupported as error:
                self.gave_way[cut] = str(error)
            else:
                if cut in self.matched or self._matches(losses, ids, cut, edit):
                    return losses
        # A row at a time: whole logits are large, and a row must not depend on its neighbours.
        singly = zip(rows, ids.split(1), strict=True)
        return torch.cat([self._by_forward(one, self.edits.of(cut, [row])) for row, one in singly])

    def _inner_losses(
        self, rows: list[int], ids: Tensor, record: Record | None, cut: str
    ) -> Tensor:
        """`forward` takes no inner cut, so these stand on the fast path having matched uncut."""
        if NATIVE not in self.matched and NATIVE not in self.gave_way:
            self._losses(rows, ids, record, NATIVE)
        if record is None or NATIVE in self.gave_way:
            raise Unsupported(f"{cut} needs the readout alone, and {self.gave_way[NATIVE]}")
        return self._fast(record, ids[:, 1:], cut)

    def _fast(self, record: Record, targets: Tensor, inner: str | None = None) -> Tensor:
        model = self.model
        with self.exponentials:
            features, flat = model.read(record, inner).flatten(0, 1), targets.flatten()
        try:
            weight = model.head_weight
        except Unsupported:
            losses = scan_vocabulary(model.head, features, flat, model.vocab_size).losses
        else:
            losses = affine_losses(model.head, weight, features, flat)
        return losses.view_as(targets)

    def _by_forward(self, ids: Tensor, edit: Edit | None) -> Tensor:
        logits = forward_edited(self.model, ids[:, :-1], edit).flatten(0, 1)
        scan = scan_vocabulary(columns, logits, ids[:, 1:].flatten(), self.model.vocab_size)
        return scan.losses.view(len(ids), -1)

    def _matches(self, losses: Tensor, ids: Tensor, cut: str, edit: Edit | None) -> bool:
        positions = losses.shape[1] if cut in WHOLE_ROW_CUTS else CONTROL_POSITIONS
        truth = self._by_forward(ids[:1, : positions + 1], edit)
        gap = float((losses[:1, :positions] - truth).abs().mean())
        if gap <= AGREEMENT:
            self.matched.add(cut)
        else:
            self.gave_way[cut] = f"the fast path differs from forward by {gap:.2g} nats a token"
        return cut in self.matched
