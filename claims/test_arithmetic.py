"""The card's figures agree with each other, with the rounding of each carried through."""

from pytest import mark

from cl33.api import Bundle, Expected
from cl33.measure import rounding


@mark.claim("arithmetic.ratio")
def test_ratio_follows_from_its_terms(bundle: Bundle, expected: Expected) -> None:
    expected.check(rounding.ratio(bundle.ledger.given(expected.entry)))


@mark.claim("arithmetic.mean")
def test_mean_follows_from_its_terms(bundle: Bundle, expected: Expected) -> None:
    expected.check(rounding.mean(bundle.ledger.given(expected.entry), expected.entry.weights))


@mark.claim("arithmetic.sum")
def test_sum_follows_from_its_terms(bundle: Bundle, expected: Expected) -> None:
    expected.check(rounding.total(bundle.ledger.given(expected.entry), expected.entry.weights))
