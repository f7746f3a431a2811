"""The per-row sums behind a figure, as a report stores them and as a comparison reads them."""

from typing import Any

import numpy as np

from cl33.measure.figure import OPERATIONS, PairedSums, PooledSums, Statistic
from cl33.report.schema import ByRow, Combined, Pooled

# In a longer slice, neighbouring rows are added up, so that a report stays small.
MAX_ROWS = 500


def stored_sums(statistic: Statistic | None) -> ByRow | None:
    """Returns None for a figure that is not made of sums, such as a largest gap."""
    if isinstance(statistic, PairedSums):
        left, right = stored_sums(statistic.left), stored_sums(statistic.right)
        if left and right:
            return Combined(operation=statistic.operation, left=left, right=right)
    if not isinstance(statistic, PooledSums) or not np.isfinite(statistic.sums).all():
        return None
    starts = np.arange(0, len(statistic.sums), -(-len(statistic.sums) // MAX_ROWS))
    sums, counts = (
        [float(f"{value:.10g}") for value in np.add.reduceat(column, starts)]
        for column in (statistic.sums, statistic.counts)
    )
    return Pooled(sums=sums, counts=counts, exponential=statistic.exponential)


def without_each_row(stored: ByRow) -> Any:
    """Returns the figure with no row left out, and then with each row left out: (1 + rows,)."""
    with np.errstate(all="ignore"):
        if isinstance(stored, Combined):
            return OPERATIONS[stored.operation](*map(without_each_row, (stored.left, stored.right)))
        sums, counts = (sum(one) - np.array([0, *one]) for one in (stored.sums, stored.counts))
        return np.exp(sums / counts) if stored.exponential else sums / counts
