"""Extracts the model from the bottleneck script, with the calls that the script makes on it.

A first run of the script gave the losses to reproduce, but may have left its model ablated. So the
script is run again here, and stopped during its native pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cl33.bundle.slices import Slice
from cl33.cuts import NATIVE
from cl33.errors import AuditError, first_line
from cl33.foreign.search.runner import Runner
from cl33.foreign.search.sites import Calls, Place
from cl33.foreign.witness.calls import CallRecorder, Step, replay
from cl33.foreign.witness.following import follow
from cl33.foreign.witness.observer import LOSS_OPERATIONS, is_vocabulary
from cl33.foreign.witness.run import AGREEMENT, Run
from cl33.foreign.witness.script import Script
from cl33.foreign.witness.tensors import REARRANGEMENTS, name_of
from cl33.measure.logits import Logits


def gap_to(run: Run, cut: str, logits: Callable[[Tensor], Tensor], device: torch.device) -> float:
    def losses(ids: Tensor) -> Tensor:
        return Logits(logits(ids[:, :-1]).flatten(0, 1)).losses(ids[:, 1:])

    return run.gap(losses, cut, device, len(run.ids))


def imitate(script: Script, run: Run, findings: dict[str, Any]) -> Runner:
    """Returns the script's own model and calls, if they give its native losses."""
    code, device = script.code.reimported(), script.code.device
    batch = max(run.batches, key=lambda one: one.length)
    recorder = CallRecorder(run.ids, batch, run.condition(NATIVE), str(code.folder))
    rows = Slice("a sample", run.ids.int().numpy())
    ending = follow(code, script.name, script.files, rows, recorder, recorder.on_load)
    if not (recorder.stopped and recorder.steps):
        cause = ending.cause or "we did not see it load weights and use them"
        raise AuditError(f"{script.name} could not be followed a second time ({cause})")
    modules = recorder.modules or []
    module = findings["module"] = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
    # A script that takes the GPU has put its model there itself. This is for one that does not.
    module.requires_grad_(False).to(device)
    ids, cause = run.ids[list(batch.rows), : batch.length].to(device), "they compute no loss"
    for steps in recorder.programs():
        findings["calls"] = list(map(str, steps))
        try:
            with code.active():
                candidates = scored_calls(steps, ids, recorder.table)
            for call in candidates[:4]:
                runner = Runner(module, code, call.__call__, recorder.table.to(device))
                if (gap := gap_to(run, NATIVE, runner.logits, device)) <= AGREEMENT:
                    return runner
                cause = (
                    f"they differ by {gap:.2g} nats a token. The model may be random, keep state"
                    " between calls or run in half precision"
                )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The script's own code may fail in any way.
            cause = first_line(error)
    raise AuditError(f"repeating the calls of {script.name} does not give its losses: {cause}")


class _Taken(BaseException):
    """Ends the calls once the logits are complete, so that no loss is computed."""


class ScoredCalls(NamedTuple):
    """The calls, and the operation that takes the logits before they are reshaped for a loss."""

    steps: list[Step]
    place: Place
    occurrence: int
    time_first: bool
    vocab_size: int

    def __call__(self, ids: Tensor) -> Tensor:
        taking = _Taking(self, ids.numel())
        taking.run(lambda: replay(self.steps, ids))
        if taking.missing:
            raise AuditError(f"the script's calls score only a part of {tuple(ids.shape)} ids")
        pieces = [one.transpose(0, 1) if self.time_first else one for one in taking.pieces]
        logits = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -2)
        return logits if logits.shape[:-1] == ids.shape else logits.reshape(*ids.shape, -1)


def scored_calls(steps: list[Step], ids: Tensor, table: Tensor) -> list[ScoredCalls]:
    """Returns one candidate for each loss that the calls compute on these ids."""
    spotting = _Spotting(steps, ids, table)
    spotting.run(lambda: replay(steps, ids))
    return spotting.found


class _Taking(Calls):
    """Collects the logits. They come in pieces if the script applies the head a part at a time."""

    ends_with = _Taken

    def __init__(self, calls: ScoredCalls, positions: int) -> None:
        super().__init__()
        self.calls, self.missing = calls, positions
        self.pieces: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(func)) == self.calls.place[0]:
            place, occurrence = self.next_call(name)
            given, calls = _first_input(args, kwargs), self.calls
            is_due = place == calls.place and occurrence >= calls.occurrence
            if is_due and given.is_floating_point() and given.shape[-1:] == (calls.vocab_size,):
                self.pieces.append(given)
                self.missing -= self.pieces[-1].shape[:-1].numel()
                if self.missing <= 0:
                    raise _Taken
        return func(*args, **(kwargs or {}))


class _Spotting(Calls):
    """Follows each loss's input back through views and casts, never through arithmetic."""

    def __init__(self, steps: list[Step], ids: Tensor, table: Tensor) -> None:
        super().__init__()
        self.steps, self.shape, self.table = steps, tuple(ids.shape), table
        self.found: list[ScoredCalls] = []
        self.origins: dict[int, tuple[ScoredCalls, Tensor]] = {}  # by the id of a view

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = name_of(func), _first_input(args, kwargs)
        call, result = self.next_call(name), func(*args, **(kwargs or {}))
        if not isinstance(given, Tensor) or given.ndim < 2 or not given.is_floating_point():
            return result
        origin = self.origins.get(id(given), (None,))[0]
        time_first = given.shape[:-1] == self.shape[::-1]
        is_whole = time_first or given.shape[:-1] == self.shape
        if is_vocabulary(given.shape[-1], self.table) and (is_whole or not origin):
            origin = ScoredCalls(self.steps, *call, time_first, given.shape[-1])
        if origin and name in REARRANGEMENTS:
            views = result if isinstance(result, tuple) else [result]
            self.origins |= {id(view): (origin, view) for view in views if view is not given}
        elif origin and name in (*LOSS_OPERATIONS, "softmax", "numpy"):
            self.found.append(origin)
        return result


def _first_input(args: Any, kwargs: Any) -> Any:
    return args[0] if args else (kwargs or {}).get("input")
