"""The second witness: what the release's own scripts print. These figures are the author's."""

from pytest import mark

from cl33.api import Expected
from cl33.runtime.second_witness import Witness


@mark.claim("witness.printed", optional=True)
def test_the_authors_script_prints_the_cards_figure(witness: Witness, expected: Expected) -> None:
    expected.check(witness.figure(expected.of))


@mark.claim("witness.agrees", optional=True)
def test_the_authors_script_agrees_with_us(witness: Witness, expected: Expected) -> None:
    expected.check(witness.disagreement())
