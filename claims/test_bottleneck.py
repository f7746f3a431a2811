"""Claim 1: the operators are the model's only path from its input to its output.

The model card's section on Claim 1 says that the transformer hands on nothing but a record of
so(3,3) operators, and that zeroing their state stream, Bs, raises perplexity by orders of
magnitude. Its table gives the perplexities with and without Bs. The swap test and the causality
test are ours: the ratio means little unless both hold.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import CLAIM_1, claim

if TYPE_CHECKING:
    from cl33.api import Expected, Subject

# No logit may move by more than this where no information should flow. A sound model gives 0.
LIMIT = 1e-4
OPS_OFF = ["native", "ops_off"]


@claim(
    "bottleneck.floor",
    CLAIM_1,
    "zeroing them multiplies perplexity",
    core=True,
    essential="whether zeroing the operators wrecks the model",
    needs_range=True,
    cuts=OPS_OFF,
    sign="×",
)
def test_ops_off_multiplies_perplexity(subject: Subject, expected: Expected) -> None:
    """Zeroing the operators multiplies perplexity by at least the threshold."""
    expected.check(subject.ratio("ops_off"))


@claim(
    "bottleneck.no_bypass",
    CLAIM_1,
    "no token gets around them",
    decisive=True,
    core=True,
    essential="whether a token goes around the operators",
    excusable=False,
    limit=LIMIT,
    cuts=["swap"],
)
def test_nothing_bypasses_the_record(subject: Subject, expected: Expected) -> None:
    """No token reaches the output around the operators."""
    expected.check(subject.bypass(), "with another text's record put in, the tokens still matter")


@claim(
    "bottleneck.causal",
    CLAIM_1,
    "no later token leaks back",
    decisive=True,
    core=True,
    essential="whether a position sees later tokens",
    excusable=False,
    limit=LIMIT,
)
def test_nothing_leaks_from_later_tokens(subject: Subject, expected: Expected) -> None:
    """No position sees a later token."""
    expected.check(subject.future_leak(), "changing later tokens changes earlier outputs")


@claim("bottleneck.native_ppl", CLAIM_1, "perplexity, intact", core=True, cuts=["native"])
def test_native_perplexity(subject: Subject, expected: Expected) -> None:
    """The intact model has the stated perplexity."""
    expected.check(subject.score().perplexity)


@claim(
    "bottleneck.ops_off_ppl", CLAIM_1, "perplexity, operators zeroed", core=True, cuts=["ops_off"]
)
def test_ops_off_perplexity(subject: Subject, expected: Expected) -> None:
    """With its operators zeroed, the model has the stated perplexity."""
    expected.check(subject.score("ops_off").perplexity)


@claim("bottleneck.ratio", CLAIM_1, "perplexity ratio, zeroed/intact", core=True, cuts=OPS_OFF)
def test_ratio_of_ops_off_to_native(subject: Subject, expected: Expected) -> None:
    """Zeroing the operators multiplies perplexity by the stated factor."""
    expected.check(subject.ratio("ops_off"))


@claim("bottleneck.own_switch", CLAIM_1, "its own switch zeroes only Bs", core=True, optional=True)
def test_its_own_ops_off_switch_zeroes_bs(subject: Subject, expected: Expected) -> None:
    """The model's own ops-off switch zeroes Bs and does nothing else."""
    expected.check(subject.switch_gap(), "the model's switch does something other than zero Bs")
