"""Proves our path against a release's script, on real rows at their full length.

The path was fitted on other rows. So whatever the script derives from its data differs between the
two runs, and fails the proof.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from cl33.bundle.slices import Slice
from cl33.cuts import NATIVE, OPS_OFF
from cl33.errors import AuditError, ScriptFault
from cl33.foreign.witness.run import AGREEMENT, PROBE_AGREEMENT
from cl33.measure.backend import fastest_products
from cl33.measure.decoding import probe_logits
from cl33.measure.edits import ops_off
from cl33.measure.figure import Figure
from cl33.measure.logits import Logits
from cl33.measure.protocol import BoundProbe, OperatorModel, model_logits
from cl33.measure.structure import gap_figure
from cl33.runtime.script_faults import problem_of
from cl33.runtime.testimony import JudgedScript


def run_ahead(script: JudgedScript | None) -> None:
    """Makes the run that a proof needs now, so that its model is freed before ours is loaded."""
    if script:
        with suppress(AuditError):  # The proof meets this error again.
            script.truth(script.stored)


def of_model(
    model: OperatorModel, script: JudgedScript, rows: Slice, size: int
) -> tuple[Figure, str]:
    """Returns the gap with ops off, and a line for the report. `size` is our batch size."""
    native = _gap(partial(model_logits, model), NATIVE, script, rows, size)
    off = _gap(partial(model_logits, model, edit=ops_off), OPS_OFF, script, rows, size)
    return off, (
        f"on {off.covered} our losses equal the script's, natively to {native:.1g} and with ops off"
        f" to {off:.1g} nats a token"
    )


def of_probe(probe: BoundProbe, script: JudgedScript, rows: Slice, size: int) -> str:
    gap = _gap(lambda ids: probe_logits(probe.decoder, probe.emit(ids)), NATIVE, script, rows, size)
    return f"on {gap.covered} the probe's losses equal the script's to {gap:.1g} nats"


def _gap(
    ours: Callable[[Tensor], Logits], cut: str, script: JudgedScript, rows: Slice, size: int
) -> Figure:
    if not len((run := script.truth(rows)).whole_rows):
        raise AuditError(str(problem_of(run)))
    with torch.no_grad(), fastest_products():
        gap = run.gap(ours, cut, script.code.device, size)
    covered = f"{len(run.compared_rows)} of the rows of {rows.name}"
    if gap > (PROBE_AGREEMENT if script.decodes else AGREEMENT):
        what = "the probe's" if script.decodes else f"our {cut}"
        raise AuditError(
            f"on {covered}, {what} losses are {gap:.2g} nats from those of {script.name}"
        )
    return gap_figure(gap, covered)


def obstacle(script: JudgedScript) -> str:
    """Says why nothing can be proved against a script, through no fault of the script's."""
    try:
        run = script.truth(script.stored)
    except AuditError as error:
        return str(error)
    if len(run.whole_rows) or isinstance(problem := problem_of(run), ScriptFault):
        return ""
    return str(problem)
