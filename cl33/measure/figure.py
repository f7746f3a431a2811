"""A measured number that remembers its unit and the per-row sums behind it."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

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
Statistic = Callable[[NDArray[np.intp]], Any]  # row indices (..., rows) → the figure (...)

CONFIDENCE = 0.95
MIN_ROWS = 8
RESAMPLES = 4000
BOOTSTRAP_SEED = 0


def nan_unless_finite(source: Any) -> Any:
    """Returns 0 where `source` is finite, and NaN where it is not.

    Counting and comparing turn a NaN into an ordinary number. Adding this carries it through.
    """
    with np.errstate(invalid="ignore"):
        return 0 * source


@dataclass(frozen=True, eq=False)
class PooledSums:
    """A statistic: the chosen rows' sums over their counts, or the exponential of that."""

    sums: Sums
    counts: Sums
    exponential: bool = False

    def __call__(self, rows: NDArray[np.intp]) -> Any:
        with np.errstate(all="ignore"):
            mean = self.sums[rows].sum(-1) / self.counts[rows].sum(-1)
            return np.exp(mean) if self.exponential else mean


OPERATIONS = {"ratio": operator.truediv, "difference": operator.sub}


@dataclass(frozen=True, eq=False)
class PairedSums:
    """A statistic: the ratio or the difference of two others, on the same rows."""

    operation: Literal["ratio", "difference"]
    left: Statistic
    right: Statistic

    def __call__(self, rows: NDArray[np.intp]) -> Any:
        return OPERATIONS[self.operation](self.left(rows), self.right(rows))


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
    rows: int
    statistic: Statistic | None

    def __new__(
        cls,
        value: float,
        unit: Unit = "number",
        span: tuple[float, float] | None = None,
        rows: int = 0,
        statistic: Statistic | None = None,
    ) -> Self:
        figure = super().__new__(cls, value)
        figure.unit, figure.rows, figure.statistic = unit, rows, statistic
        figure.span = span or (float(value), float(value))
        return figure

    @classmethod
    def pooled(
        cls, sums: Sums, counts: Sums, unit: Unit, span: tuple[float, float] | None = None
    ) -> Self:
        """Adds up sums and counts apart, and divides once. A perplexity is the exponential of that.

        100 tokens at loss 1 and 10 at loss 3 have a mean loss of 130 / 110, not 2.
        """
        statistic = PooledSums(sums.astype(float), counts.astype(float), unit == "perplexity")
        return cls(statistic(np.arange(len(sums))), unit, span, len(sums), statistic)

    def __truediv__(self, other: float) -> "Figure":
        # Otherwise a finite figure over an infinite one would come out as a finite zero.
        divisor = other if np.isfinite(other) and other else np.nan
        return self._paired(divisor, "ratio", "ratio")

    def __sub__(self, other: float) -> "Figure":
        return self._paired(other, "difference", self.unit)

    def _paired(
        self, other: float, operation: Literal["ratio", "difference"], unit: Unit
    ) -> "Figure":
        value = OPERATIONS[operation](float(self), float(other))
        left, right = self.statistic, getattr(other, "statistic", None)
        if left is None or right is None or getattr(other, "rows", 0) != self.rows:
            return Figure(value, unit)
        return Figure(value, unit, None, self.rows, PairedSums(operation, left, right))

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

    def interval(self) -> tuple[float, float] | None:
        """Returns a 95 % percentile bootstrap over rows, or None where there are too few.

        The percentiles are widened by Student's t, as plain ones cover too little on a dozen rows.
        """
        if self.statistic is None or self.rows < MIN_ROWS:
            return None
        from scipy import stats

        statistic, rows = self.statistic, self.rows
        spread = np.sqrt(rows / (rows - 1)) * stats.t.ppf((1 + CONFIDENCE) / 2, rows - 1)
        resampled = stats.bootstrap(
            (np.arange(rows),),
            lambda chosen, axis: statistic(chosen.astype(np.intp)),
            n_resamples=RESAMPLES,
            batch=max(1, 1_000_000 // rows),
            confidence_level=2 * stats.norm.cdf(spread) - 1,
            method="percentile",
            rng=np.random.default_rng(BOOTSTRAP_SEED),
        )
        low, high = map(float, resampled.confidence_interval)
        return (low, high) if np.isfinite([low, high]).all() else None
