"""Where our path is not proved, the release's script stands in for its model."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from cl33.bundle.slices import Slice
from cl33.cuts import NATIVE
from cl33.errors import AuditError
from cl33.foreign.witness.observer import Observer
from cl33.foreign.witness.run import Run
from cl33.foreign.witness.script import SAMPLE_LENGTHS, Script
from cl33.foreign.witness.tensors import Stop
from cl33.models.binding import Binding
from cl33.oplm.record import Edit

# One run of the script returns at most this many logits, which take 0.5 GB.
MAX_LOGITS = 1 << 27


class ScriptModel:
    """Each pass is a run of the script. Whatever needs the record raises `problem`."""

    def __init__(self, script: Script, context: int, problem: AuditError) -> None:
        self.script, self.context, self.problem = script, context, problem
        # This is the smallest shape of slice that the script is known to take.
        self._smallest: tuple[int, ...] = (1, SAMPLE_LENGTHS[-1] + 1)

    @cached_property
    def _sample(self) -> Run:
        if run := next(self.script.fitting_runs(), None):
            return run
        raise self.script.why_unusable

    @property
    def vocab_size(self) -> int:
        return self._sample.vocab_size

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        """Hands the script a slice of these rows, padded if it will not take it as it is."""
        if edit:
            raise self.problem
        stored = self.script.stored.ids.shape
        for least in dict.fromkeys([self._smallest, (1, stored[1]), stored]):
            padded = torch.zeros(
                max(len(ids), least[0]), max(ids.shape[1] + 1, least[1]), dtype=torch.int64
            )
            padded[: len(ids), : ids.shape[1]] = ids.cpu()
            keeper = _Keeper(padded, ids.shape, self._sample.condition(NATIVE))
            ending = self.script.follow(Slice("altered rows", padded.int().numpy()), keeper)
            if keeper.is_done:
                self._smallest = least
                return keeper.logits[keeper.copies].to(ids.device)
        cause = ending.cause or "it does not score them all"
        raise AuditError(f"{self.script.name} cannot be run on altered rows: {cause}")

    def forward_many(self, texts: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yields each text's logits, from as few runs of the script as memory allows."""
        group: list[Tensor] = []
        for text in texts:
            rows, length = sum(map(len, [*group, text])), max(x.shape[1] for x in [*group, text])
            if group and rows * length * self.vocab_size > MAX_LOGITS:
                yield from self._together(group)
                group = []
            group.append(text)
        yield from self._together(group) if group else ()

    def _together(self, texts: list[Tensor]) -> Iterator[Tensor]:
        length = max(text.shape[1] for text in texts)
        padded = torch.cat([F.pad(text, (0, length - text.shape[1])) for text in texts])
        parts = self.forward(padded).split(list(map(len, texts)))
        return (part[:, : text.shape[1]] for part, text in zip(parts, texts, strict=True))

    def refuse(self, *_: object) -> NoReturn:
        raise self.problem

    emit = read = head = rotors = refuse
    embedding = property(refuse)


class _Keeper(Observer):
    """Keeps one condition's logits for the first (rows, time), and then stops the script."""

    def __init__(self, ids: Tensor, shape: torch.Size, condition: int) -> None:
        super().__init__(ids)
        self.condition, self.logits = condition, torch.empty(0)
        self.is_kept = torch.zeros(shape, dtype=torch.bool)
        self.copies: list[int] = []
        self.is_done = False

    def on_scored(self, logits: Tensor, places: Tensor, given: Tensor) -> None:
        count, length = self.is_kept.shape
        if not self.copies:
            self.logits = torch.empty(count, length, logits.shape[1], dtype=logits.dtype)
        starts = self.ids[:count, : self.batches[-1].length].numpy()
        self.copies = [self.first_copies(starts.shape[1])[row.tobytes()] for row in starts]
        rows, times = places.T
        wanted = (rows < count) & (times < length) & (self.distinct[rows, times] > self.condition)
        wanted &= ~self.is_kept[rows.clamp(max=count - 1), times.clamp(max=length - 1)]
        self.logits[rows[wanted], times[wanted]] = logits.detach().cpu()[wanted]
        self.is_kept[rows[wanted], times[wanted]] = True
        if self.is_kept[self.copies].all():
            self.is_done = True
            raise Stop


class ScriptBinding(Binding):
    context_is_a_guess = True

    def __init__(self, script: Script, context: int, problem: AuditError) -> None:
        self.model: Any = ScriptModel(script, context, problem)
        self.problem, self.evidence = problem, [f"run only by {script.name}", str(problem)]

    def probe(self, *_: object) -> NoReturn:
        raise self.problem

    module = property(probe)
