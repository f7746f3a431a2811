"""Scores the logits that a script computes against our own reading of the slice.

Every script looks its tokens up in an embedding table, and later turns logits into losses or
predictions. Only those two operations are watched, so the script's structure does not matter.
"""

import sys
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cl33.foreign.witness.tensors import PRODUCTS, name_of, tensors_in
from cl33.measure.decoding import position_scores
from cl33.measure.logits import Logits

MODULE_CALL = torch.nn.Module.__call__.__code__
LOOKUPS = {"embedding", "__getitem__", "index_select"}
WITH_TARGETS = {"cross_entropy", "nll_loss", "gather", "take_along_dim"}
LOSS_OPERATIONS = {*WITH_TARGETS, "log_softmax", "logsumexp"}
# These are often applied to other things than logits, so they count only outside a module's call.
LAST_RESORTS = {"softmax", "argmax", "topk", "max", "amax", "sort", "argsort", "numpy"}
# Two sets of losses that differ by less than this, in nats, are one result computed twice.
SAME_LOSSES = 2e-5
SHORTEST_ROW = 4
# A head may be padded beyond its table, or leave a few special tokens out.
MAX_PADDING = 128
NO_TOKEN = -1


class Batch(NamedTuple):
    """The rows of the slice that one pass read, and how many ids of each."""

    rows: tuple[int, ...]
    length: int


def is_vocabulary(size: int, table: Tensor) -> bool:
    return 0.9 * len(table) <= size <= len(table) + MAX_PADDING


class Observer(TorchFunctionMode):
    """Keeps the scores of each position of `ids`, (rows, length), under each condition.

    A condition is one way of scoring, such as ops-off: a position's n-th distinct result. A probe
    `decodes` each position's own token, and a language model predicts the next. This is a function
    mode because the script runs unchanged and offers nothing to hook.
    """

    def __init__(self, ids: Tensor, decodes: bool = False) -> None:
        super().__init__()
        self.ids, self.decodes = F.pad(ids, (0, 1), value=NO_TOKEN), decodes
        self.conditions: list[Tensor] = []  # Each is (rows, length + 1, scores).
        self.distinct, self.repeats = torch.zeros_like(self.ids), torch.zeros_like(self.ids)
        self.batches: list[Batch] = []
        self.table, self.vocab_size = torch.empty(0, 0), 0
        self.groups: tuple[Tensor, ...] = ()  # The rows of each source.
        self.saw_other_text = False
        self._waiting = torch.empty(0, 2, dtype=torch.int64)  # The row and time of each position.
        self._latest = 0  # How many of those are of the last batch.
        self._unscored, self._head_shape = 0, torch.Size()
        self._last: tuple[Any, ...] | None = None
        self._rows_by_length: dict[int, dict[bytes, int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in LOOKUPS:
            self._note_lookup([one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)])
        elif self.batches and (name in LOSS_OPERATIONS or name in LAST_RESORTS):
            with torch.no_grad():
                self._note_scoring(name, list(tensors_in((args, kwargs))))
        result = func(*args, **kwargs)
        if name in PRODUCTS and result.ndim > 1 and is_vocabulary(result.shape[-1], self.table):
            self._head_shape, self._last = result.shape[:-1], None
            self._unscored += self._head_shape.numel()
        return result

    def on_scored(self, logits: Tensor, places: Tensor, given: Tensor) -> None:
        """Called with (n, vocabulary), each one's row and time, and the script's own tensor."""

    def first_copies(self, length: int) -> dict[bytes, int]:
        """Maps the start of a row to the first row with it. A lookup cannot tell copies apart."""
        if length not in self._rows_by_length:
            starts = reversed(list(enumerate(self.ids[:, :length].numpy())))
            self._rows_by_length[length] = {row.tobytes(): index for index, row in starts}
        return self._rows_by_length[length]

    def batch_of(self, tokens: Tensor) -> Batch | None:
        """Recognises the starts of some rows, whether batch first, time first or flattened."""
        stored = self.ids.shape[1] - 1
        layouts = [tokens, tokens.T] if tokens.ndim == 2 else [tokens.reshape(1, -1)]
        lengths = (one for one in (stored, stored - 1) if one and tokens.numel() % one == 0)
        for layout in [*layouts, *(tokens.reshape(-1, length) for length in lengths)]:
            if SHORTEST_ROW <= layout.shape[1] <= stored:
                known = self.first_copies(layout.shape[1])
                rows = [known.get(row.tobytes(), -1) for row in layout.numpy()]
                if -1 not in rows:
                    return Batch(tuple(rows), layout.shape[1])
        return None

    def _note_lookup(self, tensors: list[Tensor]) -> None:
        tokens = [one for one in tensors if one.dtype in (torch.int64, torch.int32) and one.numel()]
        tables = [one for one in tensors if one.is_floating_point() and one.ndim == 2]
        if not len(tokens) == len(tables) == 1 or len(tables[0]) < 0.9 * len(self.table):
            return
        if not (batch := self.batch_of(tokens[0].cpu().long())):
            self.saw_other_text |= tables[0] is self.table
            return
        self.table = max(self.table, tables[0], key=len)
        if [batch] != self.batches[-1:] or self._latest < len(batch.rows) * batch.length:
            self._expect(batch)
            self._unscored = 0
        self.batches.append(batch)

    def _expect(self, batch: Batch) -> None:
        """A probe may wait until the records of many batches are captured."""
        places = torch.cartesian_prod(torch.tensor(batch.rows), torch.arange(batch.length))
        keeps = self.decodes and self.batches and self.batches[-1].length == batch.length
        self._waiting, self._latest = (
            torch.cat([self._waiting] * bool(keeps) + [places]),
            len(places),
        )

    def _note_scoring(self, name: str, tensors: list[Tensor]) -> None:
        if not tensors or (given := tensors[0]).ndim < 2 or not given.is_floating_point():
            return
        logits = given.movedim(1, -1) if name in ("cross_entropy", "nll_loss") else given
        size, count = logits.shape[-1], logits.shape[:-1].numel()
        is_sure = name in (*LOSS_OPERATIONS, "argmax", "topk") or size == len(self.table)
        if not (count and is_sure and is_vocabulary(size, self.table)):
            return
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        # Inside a module's call, the readout script's logits are the language model's own.
        if (self.decodes or name in LAST_RESORTS) and MODULE_CALL in (f.f_code for f in frames):
            return
        # A loop over chunks repeats one call. Another call on the same ranking is the same chunk.
        call, logits = [(one.f_code, one.f_lasti) for one in frames], logits.reshape(count, size)
        ranking = logits[:, :8].argsort(stable=True).cpu()
        if self._last and (
            self._last[0]() is given or (call != self._last[1] and ranking.equal(self._last[2]))
        ):
            return
        named = [one for one in tensors[1:2] if name in WITH_TARGETS and one.numel() == count]
        targets = named[0].flatten().cpu() if named else None
        if not self.decodes and len(self._waiting) < count <= self._unscored:
            self._expect(self.batches[-1])  # A second condition, from the same lookup.
        if (chosen := self._choose(logits, targets, given.shape[:-1])) is None:
            return
        self._last, self._unscored = (weakref.ref(given), call, ranking), self._unscored - count
        places, is_left = self._waiting[chosen], torch.ones(len(self._waiting), dtype=torch.bool)
        is_left[chosen] = False
        self._latest = int(is_left[len(is_left) - self._latest :].sum())
        self._waiting, self.vocab_size = self._waiting[is_left], size
        self._score(logits, places, targets)
        self.on_scored(logits, places, given)

    def _layouts(self, count: int, shape: torch.Size) -> Iterator[Tensor]:
        """Yields the ways in which logits may map to the waiting positions, the likeliest first."""
        every, time, batch = torch.arange(len(self._waiting)), self._waiting[:, 1], self.batches[-1]
        latest = every[len(every) - self._latest :]
        shape = self._head_shape if len(shape) == 1 and self._head_shape.numel() == count else shape
        # A script that feeds whole rows has no target for the last position of each.
        ranges = [latest, latest[time[latest] < batch.length - 1]]
        for some in ranges[:: -1 if batch.length == self.ids.shape[1] - 1 + self.decodes else 1]:
            time_first = some[time[some].argsort(stable=True)][:count]
            ways = [some[:count], time_first.sort().values, time_first]
            first = [0, *(1 + axis for axis in (1, 0) if shape[axis:][:1] == (len(batch.rows),))]
            yield from [ways[first[-1] if len(shape) == 2 else 0], *ways]
        if self.decodes:
            yield every[:count]
            # It may pick one source's rows out of all that it has captured.
            rows = self._waiting[:, 0]
            yield from (every[torch.isin(rows, group)][:count] for group in self.groups)

    def _choose(self, logits: Tensor, targets: Tensor | None, shape: torch.Size) -> Tensor | None:
        """Tells the layout by the script's own targets, or else by what a probe reads."""
        layouts = [one for one in self._layouts(len(logits), shape) if len(one) == len(logits)]

        def fit(layout: Tensor) -> float:
            ours = self.targets(self._waiting[layout])
            if targets is not None:
                return float((ours == targets).sum())
            picked = logits.gather(1, ours.clamp(0, logits.shape[1] - 1)[:, None].to(logits.device))
            return float(picked.float().mean()) if self.decodes else 0.0

        # The margin keeps noise from overruling the likeliest layout.
        return max(layouts, key=lambda one: fit(one) + 0.5 * (one is layouts[0]), default=None)

    def targets(self, places: Tensor) -> Tensor:
        return self.ids[places[:, 0], places[:, 1] + (not self.decodes)]

    def _score(self, logits: Tensor, places: Tensor, named: Tensor | None) -> None:
        targets, whole = self.targets(places), Logits(logits.detach().float())
        on_device = targets.clamp(min=0).to(logits.device)
        scores = position_scores(whole, on_device) if self.decodes else whole.losses(on_device)
        scores = scores.reshape(len(places), -1).double().cpu()[targets >= 0]
        rows, times = places[targets >= 0].T
        for condition in self.conditions:
            if (condition[rows, times, 0] - scores[:, 0]).abs().mean() <= SAME_LOSSES:
                self.repeats[rows, times] += 1
                return
        turns = self.distinct[rows, times]
        for turn in turns.unique().tolist():
            if turn == len(self.conditions):
                self.conditions.append(scores.new_full((*self.ids.shape, len(scores.T)), torch.nan))
            self.conditions[turn][rows[turns == turn], times[turns == turn]] = scores[turns == turn]
        self.distinct[rows, times] = turns + 1
