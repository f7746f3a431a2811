"""The second witness: what the release's own two scripts give on this machine.

The model card says that `repro_bottleneck.py` and `repro_reverse_readout.py` reproduce Claim 1 and
Claim 2. The figures here are the author's, and are never counted as ours. A script runs with
`--witness`, when we cannot bind the model, or when one of our own figures has missed the card's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import claim

if TYPE_CHECKING:
    from cl33.api import Expected, Witness

PART = "Scripts"


@claim(
    "witness.printed", PART, "the author's script gives", kind="witness", core=True, optional=True
)
def test_the_authors_script_prints_the_cards_figure(witness: Witness, expected: Expected) -> None:
    """The author's own script gives the figure on the model card."""
    expected.check(witness.figure(expected.of))


@claim(
    "witness.agrees",
    PART,
    "the author's script against us",
    kind="witness",
    core=True,
    optional=True,
)
def test_the_authors_script_agrees_with_us(witness: Witness, expected: Expected) -> None:
    """The author's own script gives the figures that we measure."""
    expected.check(witness.disagreement())
