"""Recovers a script's results from the tensors that it computes, whatever it prints.

Every script looks its tokens up in an embedding table, and later turns logits into losses or
predictions. Only those two operations are watched, so the script's structure does not matter.
"""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cl33.foreign.witness.tensors import name_of, tensors_in

MODULE_CALL = torch.nn.Module.__call__.__code__
LOOKUPS = {"embedding", "__getitem__", "index_select"}
LOSS_OPERATIONS = {"cross_entropy", "log_softmax", "logsumexp", "softmax"}
RANKING_OPERATIONS = {"argmax", "topk", "max", "sort", "argsort", "numpy"}
# Two sets of losses that differ by less than this, in nats, are one result computed twice.
SAME_LOSSES = 2e-5
SHORTEST_ROW = 4
# A head may be padded beyond its table, or leave a few special tokens out.
MAX_PADDING = 128


class Batch(NamedTuple):
    """The rows of the slice that one pass read, and how many ids of each."""

    rows: tuple[int, ...]
    length: int


def is_vocabulary(size: int, table: Tensor) -> bool:
    return 0.9 * len(table) <= size <= len(table) + MAX_PADDING


def scored_logits(name: str, args: Any, kwargs: Any, table: Tensor) -> Tensor | None:
    """Returns an operation's first input, with the vocabulary last, if that input is logits."""
    logits = next(tensors_in((args, kwargs)), None)
    if logits is None or logits.ndim < 2 or not logits.is_floating_point():
        return None
    logits = logits.movedim(1, -1) if name == "cross_entropy" else logits
    return logits if is_vocabulary(logits.shape[-1], table) else None


def next_token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Takes (rows, time, vocabulary) and (rows, time), and returns flat losses on the CPU."""
    time = min(logits.shape[1], targets.shape[1])
    logits, targets = logits[:, :time].float(), targets[:, :time, None].to(logits.device)
    return (logits.logsumexp(-1) - logits.gather(-1, targets)[..., 0]).flatten().double().cpu()


class Observer(TorchFunctionMode):
    """Tracks which rows of `ids`, (rows, length), a script is reading.

    It is a function mode because the script runs unchanged and offers nothing to hook.
    """

    operations: set[str]

    def __init__(self, ids: Tensor) -> None:
        super().__init__()
        self.ids = ids
        self.batch: Batch | None = None
        self.table = torch.empty(0, 0)
        self._rows_by_length: dict[int, dict[bytes, int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in LOOKUPS:
            self._note_lookup([one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)])
        elif name in self.operations and self.batch and self.is_scoring():
            with torch.no_grad():
                if (logits := scored_logits(name, args, kwargs, self.table)) is not None:
                    self.on_logits(logits, func, args, kwargs)
        return func(*args, **kwargs)

    def is_scoring(self) -> bool:
        """Whether an operation on logits here is one that the script's figure rests on."""
        return True

    def on_batch(self, batch: Batch) -> None:
        """Called when the script looks up some rows, before `self.batch` changes."""

    def on_logits(self, logits: Tensor, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Called when the script is about to score logits."""

    def first_copy(self, row: int, length: int) -> int:
        """Returns the first row that starts with the same ids. A lookup cannot tell them apart."""
        return self._rows(length)[self.ids[row, :length].numpy().tobytes()]

    def batch_of(self, tokens: Tensor) -> Batch | None:
        """Recognises the starts of some rows, whether batch first, time first or flattened."""
        tokens, stored = tokens.cpu().long(), self.ids.shape[1]
        layouts = [tokens, tokens.T] if tokens.ndim == 2 else [tokens.reshape(1, -1)]
        layouts += [
            tokens.reshape(-1, length)
            for length in (stored, stored - 1)
            if length and tokens.numel() % length == 0
        ]
        for layout in layouts:
            if len(layout) and SHORTEST_ROW <= layout.shape[1] <= stored:
                known = self._rows(layout.shape[1])
                rows = [known.get(row.tobytes(), -1) for row in layout.numpy()]
                if -1 not in rows:
                    return Batch(tuple(rows), layout.shape[1])
        return None

    def _rows(self, length: int) -> dict[bytes, int]:
        if length not in self._rows_by_length:
            starts = reversed(list(enumerate(self.ids[:, :length].numpy())))
            self._rows_by_length[length] = {row.tobytes(): index for index, row in starts}
        return self._rows_by_length[length]

    def _note_lookup(self, tensors: list[Tensor]) -> None:
        tokens = [one for one in tensors if one.dtype in (torch.int64, torch.int32) and one.numel()]
        tables = [one for one in tensors if one.is_floating_point() and one.ndim == 2]
        if len(tokens) == len(tables) == 1 and (batch := self.batch_of(tokens[0])):
            self.table = max(self.table, tables[0], key=len)
            self.on_batch(batch)
            self.batch = batch


class LossObserver(Observer):
    """Keeps each distinct set of next-token losses that the script computes for each batch.

    The bottleneck script should leave two for each batch: native, and with ops off.
    """

    operations = LOSS_OPERATIONS

    def __init__(self, ids: Tensor) -> None:
        super().__init__(ids)
        self.losses: dict[Batch, list[Tensor]] = {}
        self._pieces: list[Tensor] = []  # a script may score a batch a part at a time

    def targets(self, batch: Batch) -> Tensor:
        return self.ids[list(batch.rows), 1 : batch.length + 1]

    def on_batch(self, batch: Batch) -> None:
        self.finish_batch()

    def on_logits(self, logits: Tensor, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        assert self.batch
        targets = self.targets(self.batch)
        if name_of(func) == "cross_entropy":
            unreduced = {**kwargs, "reduction": "none", "size_average": None, "reduce": None}
            piece = func(*args, **unreduced).flatten().double().cpu()
        elif logits.shape[:-1].numel() % len(targets) == 0:
            done = sum(map(len, self._pieces)) // len(targets)
            by_row = logits.reshape(len(targets), -1, logits.shape[-1])
            piece = next_token_losses(by_row, targets[:, done:])
        else:
            return
        if not (self._pieces and _same(piece, self._pieces[-1])):
            self._pieces.append(piece)
        if sum(map(len, self._pieces)) >= targets.numel():
            self.finish_batch()

    def finish_batch(self) -> None:
        """Stores the batch's losses, sorted, since a script may score positions in any order."""
        pieces, self._pieces = self._pieces, []
        if pieces and self.batch:
            losses, known = torch.cat(pieces).sort().values, self.losses.setdefault(self.batch, [])
            if not any(_same(losses, other) for other in known):
                known.append(losses)


class DecodingObserver(Observer):
    """Scores the probe's logits against the tokens, which it assumes come in the order read."""

    operations = LOSS_OPERATIONS | RANKING_OPERATIONS

    def __init__(self, ids: Tensor) -> None:
        super().__init__(ids)
        # For each position: a top-1 hit, a top-5 hit, and the loss in nats. NaN until it is scored.
        self.scores = torch.full((*ids.shape, 3), torch.nan, dtype=torch.float64)
        self.in_step = True  # whether each batch was scored whole before the next was read
        self._waiting = torch.empty(0, dtype=torch.int64)  # positions in the flattened ids
        self._last_predictions = torch.empty(0, dtype=torch.int64)

    def is_scoring(self) -> bool:
        """Inside a module's call the logits are the language model's own, not the probe's."""
        return all(frame.f_code is not MODULE_CALL for frame, _ in traceback.walk_stack(None))

    def on_batch(self, batch: Batch) -> None:
        if batch != self.batch or not len(self._waiting):
            starts = torch.tensor(batch.rows)[:, None] * self.ids.shape[1]
            positions = (starts + torch.arange(batch.length)).flatten()
            self._waiting = torch.cat([self._waiting, positions])

    def on_logits(self, logits: Tensor, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        logits = logits.flatten(0, -2)
        predictions = logits.argmax(-1).cpu()
        if len(logits) > len(self._waiting) or predictions.equal(self._last_predictions):
            return
        positions, self._waiting = self._waiting[: len(logits)], self._waiting[len(logits) :]
        self._last_predictions = predictions
        self.in_step &= not len(self._waiting)
        tokens = self.ids.flatten()[positions]
        top5 = (logits.topk(5).indices.cpu() == tokens[:, None]).any(-1)
        nats = next_token_losses(logits[None], tokens[None])
        self.scores.view(-1, 3)[positions] = torch.stack([predictions == tokens, top5, nats], 1)


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 0, SAME_LOSSES, equal_nan=True)
