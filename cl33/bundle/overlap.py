"""Finds long runs of tokens that two texts share, as near copies and shifted copies do."""

import numpy as np
from numpy.typing import NDArray

from cl33.bundle.slices import Ids, Slice

# A shared run counts from this length, or from half a row if that is shorter.
LONG_RUN = 64
# Shorter runs than this repeat by chance.
SHORTEST_RUN = 8
# A long stream is hashed this many tokens at a time, to bound the memory.
BLOCK = 1 << 20
_BASE = 0x9E3779B97F4A7C15


def overlap_caution(rows: Slice, others: list[Slice]) -> str:
    """Says how many rows share a long run with another row, here or in one of the other slices."""
    length = min(LONG_RUN, rows.ids.shape[1] // 2)
    if length < SHORTEST_RUN:
        return ""
    runs = _run_hashes(rows.ids, length)
    # Within a row each run is counted once, so a count above one means another row.
    ordered = np.sort(runs, axis=1)
    is_first = np.pad(ordered[:, 1:] != ordered[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    values, counts = np.unique(ordered[is_first], return_counts=True)
    found = {f"another row of {rows.name}": np.isin(runs, values[counts > 1])}
    for other in others:
        if other.ids.shape[1] >= length:
            found[f"a row of {other.name}"] = np.isin(runs, _run_hashes(other.ids, length))
    return "; ".join(
        f"{shared.any(1).sum():,} of {len(runs):,} rows share a run of {length} tokens with"
        f" {where} ({shared.mean():.1%} of all such runs)"
        for where, shared in found.items()
        if shared.any()
    )


def without_shared_runs(stream: Ids, rows: Slice) -> Ids:
    """Returns the stream (tokens,) without every long run that also occurs in one of the rows."""
    time = rows.ids.shape[1]
    length = min(max(time // 2, SHORTEST_RUN), LONG_RUN, time)
    known = np.unique(_run_hashes(rows.ids, length))
    keep = np.ones(len(stream), bool)
    for first in range(0, len(stream) - length + 1, BLOCK):
        runs = _run_hashes(stream[None, first : first + BLOCK + length - 1], length)[0]
        nearest = known[np.searchsorted(known, runs).clip(max=len(known) - 1)]
        starts = first + np.flatnonzero(nearest == runs)
        for offset in range(length):
            keep[starts + offset] = False
    return stream[keep]


def _run_hashes(ids: Ids, length: int) -> NDArray[np.uint64]:
    """Returns a hash of each run of `length` ids, (rows, time − length + 1), in linear time.

    It is a polynomial modulo 2⁶⁴, so a run's sum is the difference of two prefix sums.
    """
    time = ids.shape[1]
    powers, inverses = (
        np.full(time, base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))
    )
    sums = np.pad((ids.astype(np.uint64) * powers).cumsum(1), ((0, 0), (1, 0)))
    return (sums[:, length:] - sums[:, :-length]) * inverses[: time - length + 1]
