"""The two sides of a test's `assert`: `measured(figure)` and the `expected` fixture.

They compare as numbers do, and remember what was held against what. So the report, `cl33 freeze`
and the gate need nothing more from a test than its assertion.
"""

import math
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, TypeVar

from cl33.audit.cases import Case
from cl33.catalogue import STUDIES
from cl33.errors import AuditError
from cl33.measure.figure import POSSIBLE, Figure
from cl33.ranges import Range
from cl33.report.drift import drift_tolerance

# These are added to a printed figure's rounding, because two fp32 kernels differ by more than that.
RELATIVE_SLACK = {"perplexity": 1e-4, "ratio": 1e-4}
ABSOLUTE_SLACK = {"bits": 1e-4}
# An approximate figure is held to this where it is measured as its author measured it.
AUTHORS_PROTOCOL_SLACK = 0.05
# A ledger's decimal bounds are not exact in binary.
_HAIR = 1e-12

T = TypeVar("T")


class Expected:
    """What the ledger's entry expects. Like `pytest.approx`, it is one side of an `==`."""

    def __init__(self, case: Case) -> None:
        self.case, self.entry = case, case.entry
        self.figure: Figure | None = None
        self.claimed: Range | None = None  # The threshold in the test's body.
        self.caution = ""

    @property
    def of(self) -> str:
        """The cut, source or property that the entry names."""
        if self.entry.of is None:
            raise AuditError(f"rows.{self.case.key}: {self.entry.claim} needs an `of`")
        return self.entry.of

    def hold_to_the_authors_protocol(self) -> None:
        """Drops the allowances that the ledger makes for a protocol of ours."""
        slack = self.entry.slack and min(self.entry.slack, AUTHORS_PROTOCOL_SLACK)
        changes: dict[str, object] = {"slack": slack}
        if self.entry.on_miss == "inconclusive":
            changes |= {"on_miss": None, "fail_below": None, "reason": ""}
        self.entry = self.entry.model_copy(update=changes)
        self.case = replace(self.case, entry=self.entry)

    def choose(self, options: Mapping[str, T]) -> T:
        """Returns the option that the entry's `of` names."""
        if self.of not in options:
            raise AuditError(f"rows.{self.case.key}: `of` must be one of {', '.join(options)}")
        return options[self.of]

    def __eq__(self, value: Any) -> bool:
        if not isinstance(value, Measured):
            self.record(value)
        return self.is_met()

    def __repr__(self) -> str:
        return self.entry.range.text if self.entry.range else "anything"

    def check(self, measured: float, note: str = "", caution: str = "") -> None:
        """Does `assert measured == expected, note`. A `caution` is shown even on a pass."""
        __tracebackhide__ = True
        self.record(measured, caution)
        if not self.is_met():
            raise AssertionError(note)

    def record(self, value: Any, caution: str = "") -> Figure:
        if self.figure is not None:
            raise AuditError(f"{self.entry.claim}: a test may check only one figure")
        if not isinstance(value, Figure):
            value = Figure(float(value), "count" if isinstance(value, Integral) else "number")
        self.figure, self.caution = value, caution
        return value

    @property
    def accepted(self) -> Range | None:
        """The range that the test is held to. A printed figure gets room for other CPUs here."""
        held, figure = self.case.held_to(self.claimed), self.figure
        if not (held and held.is_printed and figure is not None):
            return held
        middle = abs(held.low + held.high) / 2
        slack = ABSOLUTE_SLACK.get(figure.unit, 0.0) + RELATIVE_SLACK.get(figure.unit, 0.0) * middle
        if self.case.claim.kind in STUDIES and self.entry.basis == "frozen":
            slack = drift_tolerance(middle, figure.unit, self.entry.drift)
        return held._replace(low=held.low - slack, high=held.high + slack)

    def is_met(self, figure: Figure | None = None) -> bool:
        """Whether the test's figure, or another, is finite and in the accepted range."""
        figure, accepted = self.figure if figure is None else figure, self.accepted
        if figure is None or not figure.is_finite:
            return False
        if accepted is None or accepted is self.claimed:
            return accepted is None or accepted.covers(figure, figure)
        # Near-ties count either way for a printed figure. A threshold gets no such benefit.
        lenient = accepted.is_printed or self.case.claim.kind == "arithmetic"
        distance = (figure if lenient else Figure(figure)).distance(accepted.low, accepted.high)
        return distance <= _HAIR * abs(figure)

    @property
    def cannot_fail(self) -> str:
        """Says why the assertion holds for any model, if it does."""
        if self.figure is None or self.accepted is None:
            return ""
        possible = POSSIBLE.get(self.figure.unit, (-math.inf, math.inf))
        if self.figure.unit == "count" and self.case.claim.kind == "integrity":
            possible = (0, math.inf)  # A user's own count may be a difference, and so negative.
        if self.accepted.covers(*possible):
            return f"every possible value is {self.accepted.text}"
        return self.figure.cannot_fail


RUNNING: ContextVar[Expected] = ContextVar("the claim test that is running")


class Measured:
    """A figure on its way into a comparison. The number on the other side is the claim."""

    def __init__(self, expected: Expected, figure: Figure) -> None:
        self._expected, self._figure = expected, figure

    def __ge__(self, limit: float) -> bool:
        return self._within(Range.compared(">=", limit))

    def __gt__(self, limit: float) -> bool:
        return self._within(Range.compared(">", limit))

    def __le__(self, limit: float) -> bool:
        return self._within(Range.compared("<=", limit))

    def __lt__(self, limit: float) -> bool:
        return self._within(Range.compared("<", limit))

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, Expected):
            return other.is_met()
        if isinstance(other, Real):
            return self._within(Range.compared("==", float(other)))
        middle, margin = other.expected, other.tolerance  # It is a `pytest.approx`.
        return self._within(Range.between(middle - margin, middle + margin))

    def __repr__(self) -> str:
        return repr(self._figure)

    def _within(self, claimed: Range) -> bool:
        if earlier := self._expected.claimed:  # As in `1 <= measured(figure) <= 2`.
            claimed = Range.between(max(earlier.low, claimed.low), min(earlier.high, claimed.high))
        self._expected.claimed = claimed
        return self._expected.is_met()


def measured(figure: float, caution: str = "") -> Any:
    """Marks the figure that a test is about, as in `assert measured(ratio) >= 100`.

    If the ledger's entry states a range of its own, the test is held to that range, and the claim
    to the number in the test. A `caution` is shown even on a pass.
    """
    if (expected := RUNNING.get(None)) is None:
        return figure
    return Measured(expected, expected.record(figure, caution))
