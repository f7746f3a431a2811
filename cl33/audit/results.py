"""Turns the way in which a test ended into its result."""

import ast
import math
import traceback
from collections.abc import Callable
from typing import Any

from cl33.audit.assertions import Expected
from cl33.catalogue import HEADLINE_PARTS, MANIFEST_CLAIM, syntax_of
from cl33.errors import (
    AuditError,
    IntegrityError,
    ManifestMismatch,
    NoRecord,
    ScriptFault,
    Unsupported,
    first_line,
    visible,
)
from cl33.measure.figure import POSSIBLE, Figure, drift_tolerance
from cl33.measure.intervals import MIN_ROWS
from cl33.ranges import Range
from cl33.report.schema import Row, Verdict
from cl33.report.wording import figure_text

NO_FIGURE = "the test compared no figure; write `assert measured(FIGURE) <= 2` or `== expected`"
NOT_ASSERTED = "a comparison did not hold, yet the test went on; `assert` it"
UNRECORDED = "no figure was recorded, so no gate sees it move; wrap it in measured()"


def result_of(
    expected: Expected, test: Callable[..., Any], error: BaseException | None, is_preview: bool
) -> Row:
    """`error` is what the test raised, if anything."""
    case, figure = expected.case, expected.figure
    asserts = expected.was_compared or any(
        isinstance(node, ast.Assert) for node in ast.walk(syntax_of(test))
    )
    if crash := _crash(expected, test, error, asserts):
        return _crashed(expected, crash)
    # pytest puts its own account of an assertion after the message that the test gave.
    note = f"\n{error or ''}".partition("\nassert ")[0].strip()
    if figure is None:
        verdict = _after_a_miss(expected) if error else "pass"
        meets_claim = None if verdict == "inconclusive" else not error
        detail = visible(note or first_line(error)) if error else ""
        return case.row(verdict, meets_claim=meets_claim, detail=detail, caution=UNRECORDED)

    claimed = _claimed(expected, failed=error is not None)
    row = case.row("pass", figure.unit, claimed, covered=figure.covered)
    if not figure.is_finite:
        row.verdict = "fail" if row.expected and not case.entry.on_miss else "error"
        row.detail = f"measured {float(figure)}, which is not finite"
        return row
    _describe(row, figure, 2 if is_preview else MIN_ROWS, case.entry.drift)
    if is_preview:  # A sample's figure neither passes nor fails, wherever it lies.
        row.verdict, row.detail = "reported", "a preview on a sample"
        return row

    row.caution = _joined(expected.caution, figure.caution, _caution(row, figure))
    if error or not (expected.is_met() or row.overruled):
        _judge_miss(row, expected, error, note)
    else:
        _judge_pass(row, expected, figure, asserts)
    return row


def _crash(
    expected: Expected, test: Callable[..., Any], error: BaseException | None, asserts: bool
) -> BaseException | None:
    """Returns what kept a test from giving an answer, or None if its own assertion decided."""
    entry, missed = expected.entry, _last_comparison_failed(expected)
    if isinstance(error, AssertionError):
        # An `assert` in torch or in a model's code says nothing about the claim.
        frames = traceback.extract_tb(error.__traceback__)
        is_own = bool(frames) and frames[-1].filename == test.__code__.co_filename
        missed |= expected.was_compared and not expected.is_met()
        return None if is_own or missed else error
    if error is not None:
        return error
    if expected.figure is None and (entry.range or entry.basis == "frozen" or not asserts):
        return AuditError(NO_FIGURE)
    return AuditError(NOT_ASSERTED) if missed and not asserts else None


def _crashed(expected: Expected, crash: BaseException) -> Row:
    claim = expected.case.claim
    verdict: Verdict = "error"
    # A bad file fails the test that is about it. Any other test could not measure.
    finding = ManifestMismatch if claim.name == MANIFEST_CLAIM else IntegrityError
    is_optional = isinstance(crash, Unsupported) and claim.optional and claim.excusable
    if is_optional or isinstance(crash, NoRecord):
        verdict = "unmeasured"
    elif isinstance(crash, ScriptFault) or (
        claim.kind == "integrity" and isinstance(crash, finding)
    ):
        verdict = "fail"
    name = type(crash).__name__
    cause = str(crash) if isinstance(crash, AuditError) else f"{name}: {first_line(crash)}"
    return expected.case.row(verdict, detail=visible(cause), raised=name)


def _last_comparison_failed(expected: Expected) -> bool:
    return bool(expected.bounds) and not expected.bounds[-1][1]


def _claimed(expected: Expected, failed: bool) -> Range | None:
    """Joins the comparisons that held, and the one on which the test failed, for the report."""
    bounds = [bound for bound, held in expected.bounds if held]
    bounds += [expected.bounds[-1][0]] if failed and _last_comparison_failed(expected) else []
    if not bounds:
        return None
    low, high = max(bound.low for bound in bounds), min(bound.high for bound in bounds)
    tightest = [bound for bound in bounds if bound[:2] == (low, high)]
    return (tightest or bounds)[-1] if tightest or low > high else Range.between(low, high)


def _after_a_miss(expected: Expected) -> Verdict:
    entry, figure = expected.entry, expected.figure
    too_low = entry.fail_below is not None and (figure is None or figure < entry.fail_below)
    return entry.on_miss if entry.on_miss and not too_low else "fail"


def _judge_miss(row: Row, expected: Expected, error: BaseException | None, note: str) -> None:
    """The test's assertion failed, or it held and the figure lies outside the ledger's range."""
    entry, figure, is_met = expected.entry, expected.figure, expected.is_met()
    assert figure is not None
    missed_own = error is not None and _last_comparison_failed(expected)
    # A figure that the test itself checks, or that `freeze` wrote, is nobody's leave to miss.
    is_leave = not (entry.is_frozen_figure or (entry.printed and expected.was_compared))
    if missed_own and entry.range and is_met and is_leave and expected.case.claim.excusable:
        row.verdict, reason = "not-replicated", f"its ledger asks only for {row.expected}"
    else:
        row.verdict, reason = _after_a_miss(expected), entry.reason
    miss = ""
    if not (is_met or row.overruled):
        miss = _miss(figure, row.expected, expected.case.accepted(figure.unit))
    elif missed_own:
        miss = _miss(figure, row.claimed, expected.bounds[-1][0])
    row.detail = _joined(miss * (row.claim != MANIFEST_CLAIM), note, figure.worst)
    row.detail = row.detail or visible(first_line(error or AssertionError()))
    row.detail += f" ({reason})" * (row.verdict != "fail")

    # A frozen figure that moved, or a ledger that asks for more, shows nothing about the claim.
    only_moved = entry.is_frozen_figure and not (is_met or missed_own)
    only_tighter = error is None and row.claimed
    if not (only_moved or only_tighter or row.verdict == "inconclusive"):
        row.meets_claim = False


def _judge_pass(row: Row, expected: Expected, figure: Figure, asserts: bool) -> None:
    entry = expected.entry
    has_own_assertion = bool(expected.bounds) or (asserts and not expected.was_compared)
    cannot_fail = figure.cannot_fail if row.expected else ""
    if not has_own_assertion and (accepted := expected.case.accepted(figure.unit)):
        # A user's own count may be a difference, and so negative.
        least = 0 if figure.unit == "count" and row.kind == "integrity" else -math.inf
        if accepted.covers(*POSSIBLE.get(figure.unit, (least, math.inf))):
            cannot_fail = f"every possible value is {accepted.text}"
    if cannot_fail:
        row.verdict, row.cannot_fail = "reported", True
        row.detail = f"it cannot fail: {cannot_fail}"
    elif not (has_own_assertion or row.expected):
        row.verdict = "reported"
    # A model's own frozen figure shows only that nothing moved. A ledger's own threshold can
    # fail a claim of the paper, but never pass it.
    is_own_threshold = entry.printed is None and row.part in HEADLINE_PARTS
    is_evidence = row.verdict == "pass" and not (entry.is_frozen_figure or is_own_threshold)
    row.meets_claim = True if has_own_assertion or is_evidence else None


def _describe(row: Row, figure: Figure, min_rows: int, drift: float | None) -> None:
    row.measured, row.by_row = _rounded(figure, 10), figure.by_row
    row.drift = _rounded(drift_tolerance(figure, figure.unit, drift), 3)
    row.curve = figure.curve and [(length, _rounded(value, 3)) for length, value in figure.curve]
    if ends := figure.interval(min_rows):
        row.interval = _rounded(ends[0], 5), _rounded(ends[1], 5)
    if figure.span[0] < figure.span[1]:
        row.ties = _rounded(figure.span[0], 10), _rounded(figure.span[1], 10)


def _miss(figure: Figure, text: str, wanted: Range | None) -> str:
    assert wanted
    side, end = ("below", wanted.low) if figure <= wanted.low else ("above", wanted.high)
    distance = abs(float(figure) - end)
    whole = math.isfinite(distance) and (figure.unit == "count" or distance > 100)
    away = f"{math.ceil(distance):,}" if whole else f"{distance:.3g}"
    measured = figure_text(figure, figure.unit, text)
    return f"expected {text}, measured {measured}: {away} {side} the range"


def _caution(row: Row, figure: Figure) -> str:
    if row.overruled:
        return f"the ledger asks only for {row.overruled}; it cannot loosen the test's limit"
    if row.caution_above is not None and figure > row.caution_above:
        return row.reason
    floor = row.low if row.is_threshold else None
    if row.interval and floor is not None and row.interval[0] <= floor <= row.interval[1]:
        return f"the floor of {floor:g} lies inside the 95 % interval"
    if figure.by_row and figure.rows < MIN_ROWS:
        return f"too few rows for an interval: {figure.rows}, and it takes {MIN_ROWS}"
    return ""


def _joined(*parts: str) -> str:
    return visible("; ".join(filter(None, parts)))


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
