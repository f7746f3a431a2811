"""Measures how much of a text the probe recovers. docs/experiments.md has the protocols."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cl33.errors import AuditError, Unsupported
from cl33.measure.decoding import SUMS, Decoding
from cl33.measure.figure import Figure, Sums, nan_unless_finite
from cl33.measure.scoring import Score

# A model is causal, so a row's start has the record that it has in the whole row.
SUBSTITUTION_POSITIONS = 64
SUBSTITUTIONS_A_ROW = 3
SUBSTITUTION_SEED = 0
OUTCOMES = ("named", "prefix_kept", "both")


def bits_gained(score: Score, decoding: Decoding) -> Figure:
    """Returns the bits that the model needs to predict a token, less the probe's to read it.

    On a row [a, b, c], both are measured on b and c.
    """
    gained = (score.nats - decoding.nats_after_first) / np.log(2)
    return Figure.pooled(gained, score.counts, "bits")


def verbatim_characters(decoding: Decoding, token_characters: NDArray[np.integer]) -> Figure:
    """Returns the share of characters that lie in a token which was read exactly."""
    characters = token_characters[decoding.ids].astype(np.int64)
    return decoding.rate(characters * (decoding.predictions == decoding.ids), characters.sum(1))


def verbatim_passages(decoding: Decoding, length: str) -> Figure:
    """Returns the share of passages with no miss. `length` is a number of tokens, or "row"."""
    rows, positions = decoding.ids.shape
    if length != "row" and not (length.isdecimal() and int(length)):
        raise AuditError(f"{length} is not a passage's length, such as 32 or row")
    size = positions if length == "row" else int(length)
    if not (count := positions // size):
        raise Unsupported(f"rows of {positions} ids hold no passage of {size}")
    hits = (decoding.predictions == decoding.ids)[:, : count * size].reshape(rows, count, size)
    return decoding.rate(hits.all(2), np.full(rows, float(count)))


def substitute(ids: Tensor, row: int, read: Callable[[Tensor], Sums]) -> Sums:
    """Replaces single tokens of a row, and counts each of OUTCOMES. `read` decodes some texts.

    The new token is that of a random position of the slice, so it is as common as text makes it.
    """
    text = ids[row, :SUBSTITUTION_POSITIONS].long()
    if len(text) < 2 or ids.min() == ids.max():
        raise Unsupported("a substitution takes rows of two ids, and two different tokens")
    random = np.random.default_rng([SUBSTITUTION_SEED, row])
    places = random.integers(1, len(text), SUBSTITUTIONS_A_ROW).tolist()
    texts = text.repeat(1 + SUBSTITUTIONS_A_ROW, 1)
    for changed, place in zip(texts[1:], places, strict=True):
        while changed[place] == text[place]:
            changed[place] = int(ids.flatten()[random.integers(ids.numel())])
    decoded = read(texts)
    before, *afters = decoded[:, len(SUMS) :]
    counts = np.zeros(len(OUTCOMES))
    for changed, place, after in zip(texts[1:], places, afters, strict=True):
        named, kept = after[place] == int(changed[place]), (after == before)[:place].all()
        counts += (named, kept, named and kept)
    return counts + nan_unless_finite(decoded[:, 0].sum())


def substitution_rates(counts: Sums) -> dict[str, Figure]:
    trials = np.full(len(counts), float(SUBSTITUTIONS_A_ROW))
    return {name: Figure.pooled(counts[:, i], trials, "rate") for i, name in enumerate(OUTCOMES)}


def miss_similarities(decoding: Decoding, embedding: Tensor) -> dict[str, Figure]:
    """Compares a missed token's embedding with the guess's, and with equally common tokens'.

    A token is as common as the guess if their counts in the slice have the same number of binary
    digits. The cosine is averaged over all such tokens, so nothing is drawn at random.
    """
    tokens = np.union1d(decoding.ids, decoding.predictions)
    true, guess = (np.searchsorted(tokens, ids) for ids in (decoding.ids, decoding.predictions))
    vectors = embedding.detach()[torch.from_numpy(tokens)].cpu().double()
    units = torch.nn.functional.normalize(vectors, dim=1).numpy()
    bands = np.frexp(np.bincount(true.ravel(), minlength=len(tokens)))[1]
    totals = np.stack([units[bands == band].sum(0) for band in range(bands.max() + 1)])

    sums = np.zeros((len(true), 3))  # Each row's misses, and the sums of their two cosines.
    for row, missed in enumerate(true != guess):
        mine, theirs = true[row, missed], guess[row, missed]
        band, among = bands[theirs], bands[mine] == bands[theirs]
        others = np.bincount(bands)[band] - 1 - among
        near = (units[mine] * units[theirs]).sum(1)
        rest = (units[mine] * (totals[band] - among[:, None] * units[mine])).sum(1) - near
        usable = others > 0
        sums[row] = usable.sum(), near[usable].sum(), (rest[usable] / others[usable]).sum()
    sums += nan_unless_finite(decoding.nats_after_first[:, None])
    if not sums[:, 0].any():
        raise Unsupported("the probe has no miss to compare")
    misses, matched = (Figure.pooled(sums[:, i], sums[:, 0], "similarity") for i in (1, 2))
    return {"misses": misses, "matched": matched, "lead": misses - matched}
