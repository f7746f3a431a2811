"""Extracts the model from the bottleneck script, with the calls that the script makes on it.

A first run of the script gave the losses to reproduce, but may have left its model ablated. So the
script is run again here, and stopped during its native pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cl33.bundle.slices import Slice
from cl33.cuts import NATIVE
from cl33.errors import AuditError, first_line
from cl33.foreign.search.runner import Runner
from cl33.foreign.search.scored import scored_calls
from cl33.foreign.witness.calls import CallRecorder
from cl33.foreign.witness.following import follow
from cl33.foreign.witness.run import AGREEMENT, Run
from cl33.foreign.witness.script import Script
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
