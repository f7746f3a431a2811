"""The difference between two groups of runs on the same rows, with its 95 % interval.

The rows' share of the noise comes from leaving out one row at a time, from all runs at once. That
pairs the runs, so that a hard row, which is hard for every model, adds nothing.
"""

from typing import Any, NamedTuple

import numpy as np

from cl33.measure.figure import CONFIDENCE, MIN_ROWS
from cl33.report.by_row import without_each_row
from cl33.report.schema import ByRow

# The noise of a figure in these units grows with its size.
BY_RATIO = ("perplexity", "ratio")


class Difference(NamedTuple):
    """`interval` is for b − a. It is None where the rows are too few to give one."""

    a: float
    b: float
    interval: tuple[float, float] | None


def difference(a: list[ByRow], b: list[ByRow], by_ratio: bool) -> Difference:
    """Each list holds one figure for each seed. With `by_ratio`, their logarithms are compared.

    A group's figure is then a geometric mean.
    """
    with np.errstate(all="ignore"):
        tables = [np.stack([without_each_row(one) for one in group]) for group in (a, b)]
        tables = [np.log(table) if by_ratio else table for table in tables]
    first, second = (float(table[:, 0].mean()) for table in tables)
    ends = None
    if tables[0].shape[1] > MIN_ROWS and all(np.isfinite(table).all() for table in tables):
        ends = second - first + _margin(*tables) * np.array([-1, 1])
    if by_ratio:
        first, second = float(np.exp(first)), float(np.exp(second))
        ends = None if ends is None else first * np.expm1(ends)
    return Difference(first, second, None if ends is None else (float(ends[0]), float(ends[1])))


def small_sample_interval(figure: ByRow, by_ratio: bool) -> tuple[float, float] | None:
    """Returns one figure's interval by the same method, which two rows are enough for."""
    with np.errstate(all="ignore"):
        table = without_each_row(figure)[None]
        table = np.log(table) if by_ratio else table
        if table.shape[1] < 3 or not np.isfinite(table).all():
            return None
        ends = table[0, 0] + _margin(0 * table, table) * np.array([-1, 1])
        low, high = np.exp(ends) if by_ratio else ends
    return (float(low), float(high)) if np.isfinite(high) else None


def _margin(a: Any, b: Any) -> float:
    """Returns half of the interval's width. Each table is (seeds, 1 + rows)."""
    from scipy import stats

    def quantile(freedom: int) -> float:
        return float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom))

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
