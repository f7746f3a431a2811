"""§3.2: with the operators intact, what the scan and the η-attention each contribute."""

from pytest import mark

from cl33.api import Expected, Subject


@mark.claim("grid.cut", cuts=["native", "of"], optional=True)
def test_perplexity_over_native_with_a_part_cut(subject: Subject, expected: Expected) -> None:
    expected.check(subject.ratio(expected.of))
