"""A measured number that remembers its unit and the per-row sums behind it."""

import math
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from cl33.measure import intervals
from cl33.measure.intervals import BY_RATIO, MIN_ROWS, OPERATIONS, ByRow, Combined, Pooled

Unit = Literal[
    "perplexity",
    "ratio",
    "bits",
    "rate",
    "logits",
    "gap",
    "count",
    "number",
    "similarity",
    "error",
    "length",
]
Sums = NDArray[np.float64]

# The values that a figure of each unit can take at all.
POSSIBLE = {
    "rate": (0.0, 1.0),
    "similarity": (-2.0, 2.0),
    "perplexity": (1.0, math.inf),
    **dict.fromkeys(("ratio", "logits", "gap", "error", "length"), (0.0, math.inf)),
}
# How far a figure may move between two runs before the gate objects.
ABSOLUTE_DRIFT = {
    "rate": 5e-4,
    "bits": 1e-3,
    "logits": 1e-4,
    "gap": 5e-4,
    "count": 0.0,
    "similarity": 5e-3,
}
# The other units may move by a share of the figure.
RELATIVE_DRIFT = 1e-3
# The tape's figures are made of rounding errors, which differ from one kernel to the next.
ROUNDING_DRIFT = {"error": 9.0, "length": 0.5}
# In a longer slice, neighbouring rows are added up, so that a report stays small.
MAX_STORED_ROWS = 500


def drift_tolerance(value: float, unit: str, stated: float | None) -> float:
    """Returns the tolerance as a distance. `stated` is a ledger entry's own `drift`."""
    if unit in ABSOLUTE_DRIFT:
        return ABSOLUTE_DRIFT[unit] if stated is None else stated
    return abs(value) * (ROUNDING_DRIFT.get(unit, RELATIVE_DRIFT) if stated is None else stated)


def nan_unless_finite(source: Any) -> Any:
    """Returns 0 where `source` is finite, and NaN where it is not.

    Counting and comparing turn a NaN into an ordinary number. Adding this carries it through.
    """
    with np.errstate(invalid="ignore"):
        return 0 * source


class Figure(float):
    """Dividing or subtracting two figures of the same rows pairs them, row for row.

    `span` holds the values that the measurement cannot tell apart, because of near-ties in a count
    or the rounding of printed inputs. A rate can only take whole steps of `grain` within it.
    """

    unit: Unit
    span: tuple[float, float]
    grain: float = 0.0
    curve: list[tuple[int, float]] | None = None  # The figure by length, for a plot.
    covered: str = ""  # What a check looked at, such as "all 24 rows".
    worst: str = ""  # Where it found its largest gap.
    cannot_fail: str = ""  # Why it holds by construction, if it does.
    caution: str = ""  # What its reader should know, such as that it is the script's own.
    rows: int = 0
    by_row: ByRow | None = None

    def __new__(
        cls, value: float, unit: Unit = "number", span: tuple[float, float] | None = None
    ) -> Self:
        figure = super().__new__(cls, value)
        figure.unit, figure.span = unit, span or (float(value), float(value))
        return figure

    @classmethod
    def pooled(
        cls, sums: Sums, counts: Sums, unit: Unit, span: tuple[float, float] | None = None
    ) -> Self:
        """Adds up sums and counts apart, and divides once. A perplexity is the exponential of that.

        100 tokens at loss 1 and 10 at loss 3 have a mean loss of 130 / 110, not 2.
        """
        sums, counts, exponential = sums.astype(float), counts.astype(float), unit == "perplexity"
        with np.errstate(all="ignore"):
            mean = sums.sum() / counts.sum()
            figure = cls(np.exp(mean) if exponential else mean, unit, span)
        if figure.is_finite:
            figure.rows = len(sums)
            figure.by_row = Pooled(sums=_kept(sums), counts=_kept(counts), exponential=exponential)
        return figure

    def with_caution(self, caution: str) -> Self:
        self.caution = caution
        return self

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, (self, *self.span)))

    def __truediv__(self, other: float) -> "Figure":
        # Otherwise a finite figure over an infinite one would come out as a finite zero.
        divisor = other if np.isfinite(other) and other else np.nan
        return self._paired(divisor, "ratio", "ratio")

    def __sub__(self, other: float) -> "Figure":
        return self._paired(other, "difference", self.unit)

    def _paired(
        self, other: float, operation: Literal["ratio", "difference"], unit: Unit
    ) -> "Figure":
        figure = Figure(OPERATIONS[operation](float(self), float(other)), unit)
        figure.caution = self.caution
        if self.by_row and isinstance(other, Figure) and other.by_row and other.rows == self.rows:
            figure.rows = self.rows
            figure.by_row = Combined(operation=operation, left=self.by_row, right=other.by_row)
        return figure

    def distance(self, low: float, high: float) -> float:
        """Returns how far the figure's span lies from a range, or NaN if it is not finite."""
        least, most = self.span
        nearest = min(max(low, least), most)
        options = [nearest]
        if self.grain and math.isfinite(nearest):
            steps = round((nearest - least) / self.grain, 6)
            options = [least + self.grain * whole(steps) for whole in (math.floor, math.ceil)]
        distance = min(max(low - value, value - high, 0.0) for value in options)
        return distance + nan_unless_finite(self)

    def interval(self, min_rows: int = MIN_ROWS) -> tuple[float, float] | None:
        """Returns the 95 % interval over rows, or None where there are too few."""
        if self.by_row is None or self.rows < min_rows:
            return None
        if isinstance(self.by_row, Combined) and self.by_row.operation == "difference":
            return intervals.interval(self.by_row, by_ratio=False)  # It may have either sign.
        ends = intervals.interval(self.by_row, self.unit in BY_RATIO)
        least, most = POSSIBLE.get(self.unit, (-math.inf, math.inf))
        return ends and (max(ends[0], least), min(ends[1], most))


def _kept(column: Sums) -> list[float]:
    starts = np.arange(0, len(column), math.ceil(len(column) / MAX_STORED_ROWS))
    return [float(f"{value:.10g}") for value in np.add.reduceat(column, starts)]
