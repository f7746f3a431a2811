"""What counting alone achieves, and the probe's accuracy on parts of a slice. None needs a pass."""

import re

import numpy as np
from numpy.typing import NDArray

from cl33.errors import AuditError
from cl33.measure.decoding import Decoding
from cl33.measure.figure import Figure
from cl33.record import SHUFFLE_SEED

Ids = NDArray[np.integer]


def _occurrences(ids: Ids) -> NDArray[np.int64]:
    """Returns how often each position's token occurs in all of `ids`."""
    return np.bincount(ids.ravel())[ids]


def unigram_perplexity(ids: Ids) -> Figure:
    """Uses the frequencies of the scored tokens, which no model that ignores context can beat."""
    targets = ids[:, 1:]
    nats = -np.log(_occurrences(targets) / targets.size).sum(1)
    return Figure.pooled(nats, np.full(len(ids), targets.shape[1]), "perplexity")


def majority_rate(ids: Ids) -> Figure:
    hits = ids == np.bincount(ids.ravel()).argmax()
    return Figure.pooled(hits.sum(1), np.full(len(ids), ids.shape[1]), "rate")


def shuffled_top1(decoding: Decoding) -> Figure:
    """A probe reads one position at a time, so shuffling records shuffles its predictions."""
    shuffled = np.random.default_rng(SHUFFLE_SEED).permuted(decoding.predictions, axis=1)
    return decoding.rate(shuffled == decoding.ids)


def top1_by_frequency(decoding: Decoding, band: str) -> Figure:
    """`band` says how often a token occurs in the slice: "1", "2_to_9" or "100_up"."""
    parts = re.fullmatch(r"(\d+)(?:_to_(\d+)|(_up))?", band)
    if not parts:
        raise AuditError(f"{band} is not a frequency band such as 1, 2_to_9 or 100_up")
    low, high = int(parts[1]), np.inf if parts[3] else int(parts[2] or parts[1])
    occurrences = _occurrences(decoding.ids)
    return decoding.top1_among((occurrences >= low) & (occurrences <= high))
