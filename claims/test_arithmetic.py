"""The model card's figures should agree with each other.

Its Claim 1 table prints ratios beside their two terms, and its Claim 2 section prints totals beside
the rates of single sources. These tests redo that arithmetic, carrying each figure's rounding
through. They run no model, so a pass reproduces nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import claim, rounding

if TYPE_CHECKING:
    from cl33.api import Bundle, Expected

PART = "Arithmetic"


@claim("arithmetic.ratio", PART, "quotient", kind="arithmetic")
def test_ratio_follows_from_its_terms(bundle: Bundle, expected: Expected) -> None:
    """A printed ratio is the quotient of the two figures printed beside it."""
    expected.check(rounding.ratio(bundle.ledger.given(expected.entry)))


@claim("arithmetic.mean", PART, "mean", kind="arithmetic")
def test_mean_follows_from_its_terms(bundle: Bundle, expected: Expected) -> None:
    """A printed overall rate is the weighted mean of the printed rates of its parts."""
    expected.check(rounding.mean(bundle.ledger.given(expected.entry), expected.entry.weights))


@claim("arithmetic.sum", PART, "sum", kind="arithmetic")
def test_sum_follows_from_its_terms(bundle: Bundle, expected: Expected) -> None:
    """A printed total is the sum of its printed parts."""
    expected.check(rounding.total(bundle.ledger.given(expected.entry), expected.entry.weights))
