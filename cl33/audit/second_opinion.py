"""Before a missed figure fails the paper, the author's own script is run on the same machine."""

from typing import TYPE_CHECKING

from cl33.audit.assertions import Expected
from cl33.audit.cases import Case
from cl33.audit.state import State
from cl33.bundle.release import has_release_names
from cl33.errors import AuditError
from cl33.measure.figure import Figure
from cl33.report.notation import figure_text
from cl33.report.schema import Row

if TYPE_CHECKING:
    from cl33.runtime.subject import Subject

STORED_SCORE = "transcript.stored_card"
# The script's figure for each claim that it speaks to. None stands for the entry's source.
SCRIPT_FIGURES = {
    "bottleneck.native_ppl": "native_ppl",
    "bottleneck.ops_off_ppl": "ops_off_ppl",
    "bottleneck.ratio": "ratio",
    "bottleneck.floor": "ratio",
    "transcript.top1": None,
    STORED_SCORE: None,
    "transcript.total_top1": "top1",
    "transcript.total_top5": "top5",
    "transcript.total_ce_bits": "ce_bits",
}
# The largest relative gap at which the script's figure is ours.
AGREEMENT = 1e-4
WHAT_TO_SEND = "please send us the JSON report (--claims-json) and the file that cl33 doctor writes"


def reconsider(state: State, expected: Expected, row: Row) -> Row:
    """Adds the second witness to a failed result, or makes it an error if the script differs."""
    bundle, case, entry = state.bundle, expected.case, expected.entry
    is_stated = entry.printed is not None or entry.basis == "paper" or bundle.ledger.release
    if not (
        row.verdict == "fail"
        and entry.claim in SCRIPT_FIGURES
        and is_stated
        and has_release_names(bundle.tree)
    ):
        return row
    from cl33.runtime.second_witness import Witness, relative_gap

    subject = bundle.subject(entry.checkpoint, entry.slice, case.device)
    witness = Witness(subject, state.witness, wanted=True)
    name = SCRIPT_FIGURES[entry.claim] or entry.of or ""
    miss = "; ".join(filter(None, [row.detail, _size(row), entry.reason]))
    try:
        theirs = witness.figure(name)
    except AuditError as error:
        alone = f"the miss stands on our figure alone, as the author's script gave none ({error})"
        return row.model_copy(update={"detail": f"{miss}; {alone}"})
    script = f"the author's {witness.script} gives {figure_text(theirs, theirs.unit, row.expected)}"
    if expected.is_met(_as_checked(case, subject, theirs)):
        verdict, finding = "error", f"{script}, as stated, so the fault is ours; {WHAT_TO_SEND}"
    elif relative_gap(witness.ours(name), theirs) <= AGREEMENT:
        verdict, finding = "fail", f"two witnesses agree: cl33 measures this, and {script} here"
    else:
        verdict = "error"
        finding = f"{script}, which is neither our figure nor the stated one; {WHAT_TO_SEND}"
    changes = {"verdict": verdict, "detail": f"{miss}; {finding}"}
    return row.model_copy(update=changes | ({"meets_claim": None} if verdict == "error" else {}))


def _as_checked(case: Case, subject: "Subject", figure: Figure) -> Figure:
    """The claim about a stored score checks a rate's distance from that score."""
    if case.entry.claim != STORED_SCORE:
        return figure
    stored = round(subject.stored_top1(case.entry.of or ""), 3)
    return Figure(figure.distance(stored, stored), "rate")


def _size(row: Row) -> str:
    if row.measured is None or not row.low or not row.high:
        return ""
    return f"that is {abs(2 * row.measured / (row.low + row.high) - 1):.2%} off"
