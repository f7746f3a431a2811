"""Turns the way in which a test ended into its line of the report."""

import ast
import math
import traceback
from collections.abc import Callable
from typing import Any

from cl33.audit.assertions import Expected
from cl33.audit.cases import range_fields
from cl33.audit.verdicts import judge
from cl33.catalogue import MANIFEST_CLAIM, syntax_of
from cl33.errors import AuditError, first_line
from cl33.measure.figure import Figure
from cl33.measure.intervals import MIN_ROWS
from cl33.report.drift import drift_tolerance
from cl33.report.notation import figure_text, visible
from cl33.report.schema import Row

NO_FIGURE = "the test compared no figure; write `assert measured(FIGURE) <= 2` or `== expected`"


def crash_of(
    expected: Expected, test: Callable[..., Any], error: BaseException | None
) -> BaseException | None:
    """Returns what kept a test from giving an answer, or None if its own assertion decided."""
    figure, entry = expected.figure, expected.entry
    if error is not None:
        if not isinstance(error, AssertionError):
            return error
        # An `assert` in torch or in a model's code says nothing about the claim.
        frames = traceback.extract_tb(error.__traceback__)
        is_own = bool(frames) and frames[-1].filename == test.__code__.co_filename
        return None if is_own or not (figure is None or expected.is_met()) else error
    if figure is None:
        has_assert = any(isinstance(node, ast.Assert) for node in ast.walk(syntax_of(test)))
        needs_figure = entry.range or entry.basis == "frozen" or not has_assert
        return AuditError(NO_FIGURE) if needs_figure else None
    if figure.is_finite and not expected.is_met():
        return AuditError("a comparison did not hold, yet the test went on; `assert` it as it is")
    return None


def result_of(
    expected: Expected,
    error: BaseException | None = None,
    crash: BaseException | None = None,
    is_preview: bool = False,
) -> Row:
    """`error` is what the test raised, and `crash` is what `crash_of` made of that."""
    case, figure = expected.case, expected.figure
    verdict, meets_claim = judge(expected, error is not None, crash)
    if crash is not None:
        is_ours = isinstance(crash, AuditError)
        cause = str(crash) if is_ours else f"{type(crash).__name__}: {first_line(crash)}"
        return case.row(verdict, detail=visible(cause))
    # pytest puts its own account of an assertion after the message that the test gave.
    note = f"\n{error or ''}".partition("\nassert ")[0].strip()
    if figure is None:
        unrecorded = "no figure was recorded, so no gate sees it move; wrap it in measured()"
        detail = visible(note or first_line(error)) if error else ""
        return case.row(verdict, meets_claim=meets_claim, detail=detail, caution=unrecorded)

    ranges = range_fields(expected.accepted, expected.claimed, figure.unit)
    row = case.row(verdict, unit=figure.unit, covered=figure.covered, **ranges)
    if not figure.is_finite:
        return row.model_copy(update={"detail": f"measured {float(figure)}, which is not finite"})
    row.measured, row.by_row = _rounded(figure, 10), figure.by_row
    row.drift = _rounded(drift_tolerance(figure, figure.unit, case.entry.drift), 3)
    if ends := figure.interval(2 if is_preview else MIN_ROWS):
        row.interval = _rounded(ends[0], 5), _rounded(ends[1], 5)
    if is_preview:  # A sample's figure neither passes nor fails, wherever it lies.
        row.verdict, row.detail = "reported", "a preview on a sample"
        return row

    row.meets_claim = meets_claim
    if figure.span[0] < figure.span[1]:
        row.ties = _rounded(figure.span[0], 10), _rounded(figure.span[1], 10)
    row.curve = figure.curve and [(length, _rounded(value, 3)) for length, value in figure.curve]
    if (stated := case.entry.range) and case.held_to(expected.claimed) != stated:
        row.overruled = stated.text
    row.caution = _joined(expected.caution, figure.caution, _caution(row, figure))
    if error is not None:
        miss = "" if expected.is_met() or row.claim == MANIFEST_CLAIM else _miss(row, figure)
        row.detail = _joined(miss, note, figure.worst) or visible(first_line(error))
        row.detail += f" ({row.reason})" if verdict != "fail" else ""
    elif expected.cannot_fail:
        row.cannot_fail, row.detail = True, f"it cannot fail: {expected.cannot_fail}"
    return row


def _miss(row: Row, figure: Figure) -> str:
    is_below = row.low is not None and figure <= row.low
    distance = abs(float(figure) - ((row.low if is_below else row.high) or 0))
    whole = figure.unit == "count" or distance > 100
    away = f"{math.ceil(distance):,}" if whole else f"{distance:.3g}"
    side, measured = "below" if is_below else "above", figure_text(figure, row.unit, row.expected)
    return f"expected {row.expected}, measured {measured}: {away} {side} the range"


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
