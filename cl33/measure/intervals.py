"""95 % intervals by the jackknife: leave out one row at a time, and see how far a figure moves.

Runs that are compared lose the same row together. That pairs them, so a row that is hard for every
model adds no noise to their difference.
"""

import operator
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

CONFIDENCE = 0.95
MIN_ROWS = 8
# The noise of a figure in these units grows with its size, so its logarithm is used.
BY_RATIO = ("perplexity", "ratio")
OPERATIONS = {"ratio": operator.truediv, "difference": operator.sub}

Finite = Annotated[float, Field(allow_inf_nan=False)]


class Pooled(BaseModel):
    """The sum of `sums` over the sum of `counts`, or its exponential. Each has an entry a row."""

    sums: list[Finite]
    counts: list[Finite]
    exponential: bool = False


class Combined(BaseModel):
    """The ratio or the difference of two figures of the same rows."""

    operation: Literal["ratio", "difference"]
    left: "Pooled | Combined"
    right: "Pooled | Combined"


ByRow = Pooled | Combined


class Difference(NamedTuple):
    """`interval` is for b − a. It is None where the rows are too few to give one."""

    a: float
    b: float
    interval: tuple[float, float] | None


def value_of(figure: ByRow) -> float:
    return float(_table([figure], by_ratio=False)[0, 0])


def interval(figure: ByRow, by_ratio: bool) -> tuple[float, float] | None:
    """Returns None for a single row, or where leaving out a row leaves no finite figure."""
    table = _table([figure], by_ratio)
    if table.shape[1] < 3 or not np.isfinite(table).all():
        return None
    ends = table[0, 0] + _margin(0 * table, table) * np.array([-1, 1])
    with np.errstate(over="ignore"):
        low, high = np.exp(ends) if by_ratio else ends
    return (float(low), float(high)) if np.isfinite(high) else None


def difference(a: list[ByRow], b: list[ByRow], by_ratio: bool) -> Difference:
    """Each list holds one figure for each seed. With `by_ratio`, its mean is a geometric one."""
    tables = [_table(group, by_ratio) for group in (a, b)]
    first, second = (float(table[:, 0].mean()) for table in tables)
    ends = None
    if tables[0].shape[1] > MIN_ROWS and all(np.isfinite(table).all() for table in tables):
        ends = second - first + _margin(*tables) * np.array([-1, 1])
    if by_ratio:
        first, second = float(np.exp(first)), float(np.exp(second))
        ends = None if ends is None else first * np.expm1(ends)
    return Difference(first, second, None if ends is None else (float(ends[0]), float(ends[1])))


def _table(figures: list[ByRow], by_ratio: bool) -> Any:
    with np.errstate(all="ignore"):
        table = np.stack([_without_each_row(figure) for figure in figures])
        return np.log(table) if by_ratio else table


def _without_each_row(figure: ByRow) -> Any:
    """Returns the figure with no row left out, and then with each row left out: (1 + rows,)."""
    if isinstance(figure, Combined):
        return OPERATIONS[figure.operation](*map(_without_each_row, (figure.left, figure.right)))
    sums, counts = (sum(one) - np.array([0, *one]) for one in (figure.sums, figure.counts))
    return np.exp(sums / counts) if figure.exponential else sums / counts


def _margin(a: Any, b: Any) -> float:
    """Returns half of the interval's width. Each table is (seeds, 1 + rows)."""
    from scipy.special import stdtrit

    def quantile(freedom: int) -> float:
        return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))

    rows = a.shape[1] - 1
    # These are the jackknife's pseudo-values, centred: how far each row pulls each run's figure.
    pulls = [(rows - 1) * (one[:, 1:].mean(1, keepdims=True) - one[:, 1:]) for one in (a, b)]
    of_rows = (pulls[1].mean(0) - pulls[0].mean(0)).var(ddof=1) / rows
    if len(a) == len(b) == 1:
        return quantile(rows - 1) * float(np.sqrt(of_rows))

    # A lone run is taken to vary as much as the other group's seeds do.
    several = [index for index, one in enumerate((a, b)) if len(one) > 1]
    of_seeds = in_both = 0.0
    for index, group in enumerate((a, b)):
        model = index if index in several else several[0]
        of_seeds += (a, b)[model][:, 0].var(ddof=1) / len(group)
        # What one seed does on one row is part of both variances, and must count only once.
        in_both += pulls[model].var(0, ddof=1).sum() / (rows - 1) / rows / len(group)
    sizes = [len((a, b)[index]) for index in several]
    freedom = 2 * len(a) - 2 if len(a) == len(b) else min(sizes) - 1
    beyond_seeds = max(0.0, of_rows - in_both)
    return float(
        np.sqrt(quantile(freedom) ** 2 * of_seeds + quantile(rows - 1) ** 2 * beyond_seeds)
    )
