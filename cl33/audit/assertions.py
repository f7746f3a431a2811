"""The two sides of a test's `assert`: `measured(figure)` and the `expected` fixture.

Both compare as Python would. On the way they note the figure, for the report and the gate.
"""

import operator
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from cl33.audit.cases import Case
from cl33.errors import AuditError
from cl33.measure.figure import Figure
from cl33.ranges import Range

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
        self.caution = ""
        self.was_compared = False  # Whether the test itself held its figure against the entry.
        self.bounds: list[tuple[Range, bool]] = []  # Each comparison with a number, and its answer.

    @property
    def of(self) -> str:
        """The cut, source or property that the entry names."""
        if self.entry.of is None:
            raise AuditError(f"rows.{self.case.key}: {self.entry.claim} needs an `of`")
        return self.entry.of

    def choose(self, options: Mapping[str, T]) -> T:
        """Returns the option that the entry's `of` names."""
        if self.of not in options:
            raise AuditError(f"rows.{self.case.key}: `of` must be one of {', '.join(options)}")
        return options[self.of]

    def hold_to_the_authors_protocol(self) -> None:
        """Drops the allowances that the ledger makes for a protocol of ours."""
        slack = self.entry.slack and min(self.entry.slack, AUTHORS_PROTOCOL_SLACK)
        changes: dict[str, object] = {"slack": slack}
        if self.entry.on_miss == "inconclusive":
            changes |= {"on_miss": None, "fail_below": None, "reason": ""}
        self.entry = self.entry.model_copy(update=changes)
        self.case = replace(self.case, entry=self.entry)

    def __eq__(self, value: Any) -> bool:
        self.record(value)
        self.was_compared = True
        return self.is_met()

    def __repr__(self) -> str:
        return self.entry.range.text if self.entry.range else "anything"

    def check(self, measured: float, note: str = "", caution: str = "") -> None:
        """Does `assert measured == expected, note`. A `caution` is shown even on a pass."""
        __tracebackhide__ = True
        if self.record(measured, caution) != self:
            raise AssertionError(note)

    def record(self, value: Any, caution: str = "") -> Figure:
        if isinstance(value, bool | np.bool_) or str(getattr(value, "dtype", "")) == "torch.bool":
            raise AuditError(f"{value} is no figure; write `assert measured(FIGURE) >= 100`")
        if not isinstance(value, Figure):
            value = Figure(float(value), "count" if isinstance(value, Integral) else "number")
        if self.figure is None:
            self.figure = value
        elif not np.array_equal(self.figure, value, equal_nan=True):
            raise AuditError(f"{self.entry.claim}: a test may check only one figure")
        self.caution = caution or self.caution
        return self.figure

    def is_met(self) -> bool:
        """Whether the figure is finite, and in the entry's range if that has one."""
        if (figure := self.figure) is None or not figure.is_finite:
            return False
        if (accepted := self.case.accepted(figure.unit)) is None:
            return True
        # Near-ties count either way for a printed figure. A threshold gets no such benefit.
        lenient = accepted.is_printed or self.case.claim.kind == "arithmetic"
        distance = (figure if lenient else Figure(figure)).distance(accepted.low, accepted.high)
        return distance <= _HAIR * abs(figure)


RUNNING: ContextVar[Expected] = ContextVar("the claim test that is running")


def _noting(sign: str, compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "Measured", other: Any) -> Any:
        answer = compare(self.value, other.value if isinstance(other, Measured) else other)
        if bound := _bound(sign, other):
            self.expected.bounds.append((bound, bool(answer)))
        return answer

    return method


def _bound(sign: str, other: Any) -> Range | None:
    if isinstance(other, Real):
        return Range.compared(sign, float(other))
    if isinstance(middle := getattr(other, "expected", None), Real):  # It is a `pytest.approx`.
        return Range.between(middle - other.tolerance, middle + other.tolerance)
    return None


class Measured(float):
    """A float that notes the numbers with which it is compared."""

    value: Any
    expected: Expected

    __ge__, __gt__ = _noting(">=", operator.ge), _noting(">", operator.gt)
    __le__, __lt__ = _noting("<=", operator.le), _noting("<", operator.lt)
    __eq__, __hash__ = _noting("==", operator.eq), float.__hash__

    def __ne__(self, other: Any) -> Any:
        return self.value != other


def measured(figure: float, caution: str = "") -> float:
    """Marks the figure that a test is about, as in `assert measured(ratio) >= 100`.

    It returns the figure as a float. A `caution` is shown even on a pass.
    """
    if (expected := RUNNING.get(None)) is None:
        return figure
    marked = Measured(expected.record(figure, caution))
    marked.value, marked.expected = figure, expected
    return marked
