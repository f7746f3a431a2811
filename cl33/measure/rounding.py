"""Arithmetic on printed figures. Each term is (value, low, high), and a result spans its ends."""

from collections.abc import Sequence

from cl33.errors import AuditError
from cl33.measure.figure import Figure

Terms = Sequence[tuple[float, float, float]]


def total(terms: Terms, weights: Sequence[float] = ()) -> Figure:
    weights = weights or [1] * len(terms)
    if not terms or len(weights) != len(terms):
        raise AuditError("`given` needs a term, and `weights` one number for each term")
    scaled = [[weight * end for end in term] for weight, term in zip(weights, terms, strict=True)]
    span = (sum(map(min, scaled)), sum(map(max, scaled)))
    return Figure(sum(term[0] for term in scaled), "number", span)


def mean(terms: Terms, weights: Sequence[float] = ()) -> Figure:
    """A negative weight takes a known part out of a known whole."""
    weights = weights or [1] * len(terms)
    if sum(weights) <= 0:
        raise AuditError("`given` needs a term, and `weights` a positive sum")
    return total(terms, [weight / sum(weights) for weight in weights])


def ratio(terms: Terms) -> Figure:
    if len(terms) != 2 or min(terms[0][1], terms[1][1]) <= 0:
        raise AuditError("a ratio needs two positive terms in `given`")
    (top, top_low, top_high), (bottom, bottom_low, bottom_high) = terms
    return Figure(top / bottom, "number", (top_low / bottom_high, top_high / bottom_low))
