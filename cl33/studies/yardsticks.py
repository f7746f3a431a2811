"""Baselines to read the claims' figures against, and the probe's accuracy on subsets of tokens."""

import re

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cl33.errors import AuditError, Unsupported
from cl33.measure.decoding import Decoding
from cl33.measure.figure import Figure
from cl33.oplm.record import SHUFFLE_SEED
from cl33.runtime.subject import Subject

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


def top1_on_unseen_tokens(subject: Subject) -> Figure:
    """Scores only the positions whose token was not in the probe's training text."""
    seen = subject.weights.probe_checkpoint.metadata.get("seen_tokens")
    if not isinstance(seen, Tensor):
        raise Unsupported("the probe's file does not say which tokens it was trained on")
    return subject.decode().top1_among(~seen[subject.cpu_ids].numpy())


def ratio_of_another_model(subject: Subject, other: Subject, cut: str) -> Figure:
    """Scores `subject`'s slice with `other`, which must give those ids the same tokens."""
    ids, ours, theirs = np.unique(subject.slice.ids).tolist(), subject.tokenizer, other.tokenizer
    differs = ids[-1] >= other.model.vocab_size
    if ours is not None and theirs is not None:
        differs |= any(ours.id_to_token(one) != theirs.id_to_token(one) for one in ids)
    if differs:
        raise Unsupported(f"the slice has ids that {other.weights.name} does not")
    return other.on(subject.slice).ratio(cut)
