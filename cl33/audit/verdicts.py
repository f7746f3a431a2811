"""The one place where a measured figure meets an expected range."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from cl33.audit.cases import Case
from cl33.catalogue import MANIFEST_CLAIM, claim_named
from cl33.errors import AuditError, IntegrityError, ManifestMismatch, NoRecord, Unsupported
from cl33.measure.figure import MIN_ROWS, Figure
from cl33.report.by_row import stored_sums
from cl33.report.differences import BY_RATIO, small_sample_interval
from cl33.report.drift import drift_tolerance
from cl33.report.notation import figure_text
from cl33.report.schema import Row, Verdict

# These are added to a printed figure's rounding, because two fp32 kernels differ by more than that.
RELATIVE_SLACK = {"perplexity": 1e-4, "ratio": 1e-4}
ABSOLUTE_SLACK = {"bits": 1e-4}
# Decimal bounds are not exact in binary.
_HAIR = 1e-12
# The values that a figure of each unit can take at all.
POSSIBLE = {
    "rate": (0.0, 1.0),
    "similarity": (-2.0, 2.0),
    "perplexity": (1.0, math.inf),
    **dict.fromkeys(("ratio", "logits", "gap", "count", "error", "length"), (0.0, math.inf)),
}

T = TypeVar("T")


class NotAPass(Exception):
    """Ends a test whose verdict is neither a pass nor merely reported."""


class Expected:
    """The `expected` fixture. A claim's test measures one figure and hands it to `check`."""

    def __init__(self, case: Case, is_preview: bool = False) -> None:
        self.case, self.entry, self.is_preview = case, case.entry, is_preview
        self.row: Row | None = None
        self.unmet = ""  # An assumption that does not hold, so that the figure cannot be judged.

    @property
    def of(self) -> str:
        if self.entry.of is None:
            raise AuditError(f"rows.{self.case.key}: {self.entry.claim} needs an `of`")
        return self.entry.of

    def choose(self, options: Mapping[str, T]) -> T:
        """Returns the option that the entry's `of` names."""
        if self.of not in options:
            raise AuditError(f"rows.{self.case.key}: `of` must be one of {', '.join(options)}")
        return options[self.of]

    def check(self, measured: float, note: str = "", caution: str = "") -> None:
        """`note` says what was found, and is shown on a miss. A `caution` is always shown."""
        __tracebackhide__ = True
        if self.row is not None:
            self.row = None
            raise AuditError(f"{self.entry.claim}: a test may check only one figure")
        if not isinstance(measured, Figure):
            measured = Figure(float(measured), "count" if isinstance(measured, int) else "number")
        self.row = judge(self.case, measured, note)
        if self.is_preview and self.row.measured is not None:
            self.row = _as_preview(self.row)
        if self.unmet:
            self.row.verdict, self.row.detail = "error", self.unmet
        self.row.caution = _joined(caution, self.row.caution)
        if self.row.verdict not in ("pass", "reported"):
            raise NotAPass(self.row.detail)


def judge(case: Case, figure: Figure, note: str = "") -> Row:
    entry, value = case.entry, float(figure)
    low, high = _accepted(case, figure)
    common: dict[str, Any] = {"low": _finite(low), "high": _finite(high)}
    common |= {"unit": figure.unit, "covered": figure.covered}
    if not all(map(math.isfinite, (value, *figure.span))):
        # No mark excuses this, and with no range there is nothing for it to fail against.
        failed = case.bounds and not entry.on_miss
        detail = f"measured {value}, which is not finite"
        return case.row("fail" if failed else "error", detail=detail, **common)

    # Ties count either way for a printed figure. A threshold gets no such benefit.
    lenient = entry.printed or case.kind == "arithmetic"
    distance = (figure if lenient else Figure(value)).distance(low, high)
    verdict: Verdict = "pass" if case.bounds else "reported"
    detail = cannot_fail = ""
    if distance > _HAIR * abs(value):
        excused = entry.fail_below is None or value >= entry.fail_below
        verdict = entry.on_miss if entry.on_miss and excused else "fail"
        miss = _miss(case, figure, distance, "below" if value < low else "above")
        detail = note if entry.claim == MANIFEST_CLAIM else _joined(miss, note, figure.worst)
        detail += f" ({entry.reason})" if verdict != "fail" else ""
    elif case.bounds and (cannot_fail := figure.cannot_fail or _vacuous(case, figure.unit)):
        verdict, detail = "reported", f"not counted as a pass: {cannot_fail}"
    interval = figure.interval()
    return case.row(
        verdict,
        measured=_tidy(value),
        interval=interval and tuple(_tidy(end, 5) for end in interval),
        ties=tuple(map(_tidy, figure.span)) if figure.span[0] < figure.span[1] else None,
        curve=figure.curve and [(length, _tidy(value, 3)) for length, value in figure.curve],
        drift=_tidy(drift_tolerance(value, figure.unit, entry.drift), 3),
        by_row=stored_sums(figure.statistic),
        detail=detail,
        cannot_fail=bool(cannot_fail),
        caution=_caution(case, figure, interval),
        **common,
    )


def _as_preview(row: Row) -> Row:
    """A sample's figure neither passes nor fails, wherever it lies."""
    interval = row.by_row and small_sample_interval(row.by_row, row.unit in BY_RATIO)
    least, most = POSSIBLE.get(row.unit, (0.0 if row.unit == "bits" else -math.inf, math.inf))
    ends = interval and tuple(_tidy(min(max(end, least), most), 5) for end in interval)
    changes = {"verdict": "reported", "detail": "a preview on a sample", "caution": ""}
    return row.model_copy(update={**changes, "interval": ends, "ties": None})


def unjudged(case: Case, error: AuditError) -> Row:
    """Returns the result of a test that raised before it had a figure."""
    claim = case.claim
    verdict: Verdict = "error"
    is_optional = isinstance(error, Unsupported) and claim.optional and claim.excusable
    if is_optional or isinstance(error, NoRecord):
        verdict = "unmeasured"
    elif isinstance(error, ManifestMismatch):
        verdict = "fail" if claim.name == MANIFEST_CLAIM else "error"
    elif isinstance(error, IntegrityError) and case.kind == "integrity":
        verdict = "fail"
    return case.row(verdict, detail=str(error))


def _accepted(case: Case, figure: Figure) -> tuple[float, float]:
    low, high = case.bounds or (-math.inf, math.inf)
    if case.entry.printed is None or case.overruling_limit is not None:
        return low, high
    slack = ABSOLUTE_SLACK.get(figure.unit, 0.0)
    slack += RELATIVE_SLACK.get(figure.unit, 0.0) * abs(low + high) / 2
    return low - slack, high + slack


def _miss(case: Case, figure: Figure, distance: float, side: str) -> str:
    measured = figure_text(float(figure), figure.unit, case.expected)
    whole = figure.unit == "count" or distance > 100
    away = f"{math.ceil(distance):,}" if whole else f"{distance:.3g}"
    return f"expected {case.expected}, measured {measured}: {away} {side} the range"


def _vacuous(case: Case, unit: str) -> str:
    """Returns the reason, if the range holds every value that the figure could take."""
    least, most = POSSIBLE.get(unit, (-math.inf, math.inf))
    # A user's own count may well be a difference, and so be negative.
    if unit == "count" and not claim_named(case.entry.claim):
        return ""
    low, high = case.bounds or (least, most)
    return f"every possible value is {case.expected}" if low <= least and most <= high else ""


def _caution(case: Case, figure: Figure, interval: tuple[float, float] | None) -> str:
    entry = case.entry
    if case.overruling_limit is not None:
        return f"the ledger asks only for {case.stated}; it cannot loosen our limit, which was used"
    if entry.caution_above is not None and figure > entry.caution_above:
        return entry.reason
    if interval and entry.at_least is not None and interval[0] <= entry.at_least <= interval[1]:
        return f"the floor of {entry.at_least:g} lies inside the 95 % interval"
    if figure.statistic and figure.rows < MIN_ROWS:
        return f"too few rows for an interval: {figure.rows}, and it takes {MIN_ROWS}"
    return ""


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))


def _finite(bound: float) -> float | None:
    return _tidy(bound, 12) if math.isfinite(bound) else None


def _tidy(value: float, digits: int = 10) -> float:
    return float(f"{value:.{digits}g}")
