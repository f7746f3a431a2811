"""Proves our path against a release's script, on real rows at their full length.

The path was fitted on other rows. So whatever the script derives from its data differs between the
two runs, and fails the proof. The rows that a proof has scored count toward the figures.
"""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from cl33.bundle.slices import Slice
from cl33.cuts import NATIVE, OPS_OFF
from cl33.errors import AuditError, ScriptFault
from cl33.foreign.witness.faults import problem_of
from cl33.foreign.witness.run import AGREEMENT, PROBE_AGREEMENT
from cl33.foreign.witness.script import Script
from cl33.measure.backend import fastest_products
from cl33.measure.decoding import DECODING, position_scores, probe_logits, row_sums
from cl33.measure.edits import ops_off
from cl33.measure.figure import Figure
from cl33.measure.protocol import BoundProbe, OperatorModel, model_logits
from cl33.measure.structure import gap_figure
from cl33.models.weights import ScoredRows


def run_ahead(script: Script | None) -> None:
    """Makes the run that a proof needs now, so that its model is freed before ours is loaded."""
    if script:
        with suppress(AuditError):  # The proof meets this error again.
            script.truth(script.stored)


def of_model(
    model: OperatorModel,
    script: Script,
    rows: Slice,
    size: int,
    proved: ScoredRows,
    may_differ: bool,
) -> tuple[Figure, str]:
    """Returns the gap with ops off, and a line for the report. `size` is our batch size.

    It raises if the native losses differ, or those with ops off unless they `may_differ`.
    """
    scored: ScoredRows = {}

    def gap(cut: str, limit: float) -> Figure:
        def losses(ids: Tensor) -> Tensor:
            edit = ops_off if cut == OPS_OFF else None
            found = model_logits(model, ids[:, :-1].contiguous(), edit).losses(ids[:, 1:])
            scored.update(zip(_keys(cut, ids), found.sum(1).cpu().numpy(), strict=True))
            return found

        return _gap(losses, cut, script, rows, size, limit)

    native, off = gap(NATIVE, AGREEMENT), gap(OPS_OFF, torch.inf if may_differ else AGREEMENT)
    proved.update(scored)
    return off, (
        f"on {off.covered} our losses equal the script's natively, to {native:.1g} nats a token;"
        f" with ops off the two are {off:.1g} apart"
    )


def of_probe(probe: BoundProbe, script: Script, rows: Slice, size: int, proved: ScoredRows) -> str:
    scored: ScoredRows = {}

    def losses(ids: Tensor) -> Tensor:
        logits = probe_logits(probe.decoder, probe.emit(ids))
        scores = position_scores(logits, ids.flatten()).unflatten(0, ids.shape)
        scored.update(zip(_keys(DECODING + NATIVE, ids), row_sums(scores), strict=True))
        return scores[..., 0]

    gap = _gap(losses, NATIVE, script, rows, size, PROBE_AGREEMENT)
    proved.update(scored)
    return f"on {gap.covered} the probe's losses equal the script's to {gap:.1g} nats"


def _keys(work: str, ids: Tensor) -> list[tuple[str, bytes]]:
    return [(work, row.tobytes()) for row in ids.int().cpu().numpy()]


def _gap(
    ours: Callable[[Tensor], Tensor], cut: str, script: Script, rows: Slice, size: int, limit: float
) -> Figure:
    if not len((run := script.truth(rows)).whole_rows):
        raise AuditError(str(problem_of(run)))
    with torch.no_grad(), fastest_products():
        gap = run.gap(ours, cut, script.code.device, size)
    covered = f"{len(run.compared_rows)} of the rows of {rows.name}"
    if not gap < limit:
        what = "the probe's" if script.decodes else f"our {cut}"
        raise AuditError(
            f"on {covered}, {what} losses are {gap:.2g} nats from those of {script.name}"
        )
    return gap_figure(gap, covered)


def obstacle(script: Script) -> str:
    """Says why nothing can be proved against a script, through no fault of the script's."""
    try:
        run = script.truth(script.stored)
    except AuditError as error:
        return str(error)
    if len(run.whole_rows) or isinstance(problem := problem_of(run), ScriptFault):
        return ""
    return str(problem)
