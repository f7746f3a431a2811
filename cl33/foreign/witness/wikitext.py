"""Scores WikiText in the windows that a release's own script cuts from it."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from cl33.bundle.privacy import without_folders
from cl33.bundle.slices import Slice
from cl33.foreign.witness.faults import problem_of
from cl33.foreign.witness.observer import NO_TOKEN, SHORTEST_ROW, WITH_TARGETS, Batch, Observer
from cl33.foreign.witness.run import Run
from cl33.foreign.witness.script import Script, key_of


def run_on_wikitext(script: Script) -> Slice | str:
    """Runs the script with no slice. Returns the whole windows that it read, or why it cannot."""
    print(f"\ncl33: running {script.name} in its WikiText mode", file=sys.stderr)
    run = Run(script.name, None, seen := _WindowObserver(), script.follow(None, seen))
    if problem := problem_of(run):
        return str(without_folders(str(problem), {script.code.folder: "."}))
    lengths = (run.ids >= 0).sum(1)
    ids = run.ids[lengths == lengths.max(), : int(lengths.max())].int().numpy()
    if ids[0, :-1].tobytes() in script.stored.ids.tobytes():
        return f"with no slice, {script.name} scores {script.stored.name}"
    protocol = f"{len(run.ids):,} windows, as {script.name} cuts them"
    rows = Slice("WikiText-103 test", ids, protocol=protocol)
    script.runs[key_of(rows)] = run
    return rows


class _WindowObserver(Observer):
    """For a text that the script cuts itself: learns each window and its targets as they come."""

    def __init__(self) -> None:
        super().__init__(torch.empty(0, 0, dtype=torch.int64))
        self.windows: dict[bytes, int] = {}

    def batch_of(self, tokens: Tensor) -> Batch | None:
        tokens = tokens.reshape(-1, *tokens.shape[-1:])
        if tokens.ndim < 2 or tokens.shape[1] < SHORTEST_ROW or (tokens.diff() == 1).all():
            return None  # These are positions, or too few ids to tell.
        rows = [self.windows.setdefault(one.tobytes(), len(self.windows)) for one in tokens.numpy()]
        more_rows = len(self.windows) * (len(self.windows) > len(self.ids))
        room = (0, max(0, tokens.shape[1] + 2 - self.ids.shape[1]), 0, more_rows)
        if any(room):
            self.ids = F.pad(self.ids, room, value=NO_TOKEN)
            self.distinct, self.repeats = F.pad(self.distinct, room), F.pad(self.repeats, room)
            self.conditions = [
                F.pad(one, (0, 0, *room), value=torch.nan) for one in self.conditions
            ]
        self.ids[rows, : tokens.shape[1]] = tokens
        return Batch(tuple(rows), tokens.shape[1])

    def _note_scoring(self, name: str, tensors: list[Tensor]) -> None:
        if name in WITH_TARGETS:
            super()._note_scoring(name, tensors)

    def _score(self, logits: Tensor, places: Tensor, named: Tensor | None) -> None:
        if named is not None:
            is_last = self.targets(places) == NO_TOKEN
            self.ids[places[is_last, 0], places[is_last, 1] + 1] = named[is_last].clamp(
                min=NO_TOKEN
            )
            # Windows that overlap mask the targets which an earlier one has scored.
            super()._score(logits[(named >= 0).to(logits.device)], places[named >= 0], named)
