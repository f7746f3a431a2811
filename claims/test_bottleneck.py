"""Claim 1: the operators are the model's only path from its input to its output.

The transformer hands on nothing but so(3,3) operators. The model card says that zeroing their state
stream, Bs ("ops-off"), raises perplexity by orders of magnitude, which we read as 100×. That ratio
means little unless the next two tests hold too.
"""

from cl33.api import CLAIM_1, claim, measured


@claim(
    "bottleneck.floor",
    CLAIM_1,
    "zeroing them raises perplexity",
    essential=True,
    unit="ratio",
    cuts=["native", "ops_off"],
)
def test_ops_off_raises_perplexity_at_least_100x(subject):
    """Zeroing the operators multiplies perplexity by 100 or more."""
    assert measured(subject.ratio("ops_off")) >= 100


@claim(
    "bottleneck.no_bypass",
    CLAIM_1,
    "no token gets around them",
    essential=True,
    excusable=False,
    cuts=["swap"],
)
def test_tokens_without_their_operators_move_logits_at_most_1e_4(subject):
    """With another text's operators put in, the tokens move no logit."""
    assert measured(subject.bypass()) <= 1e-4


@claim("bottleneck.causal", CLAIM_1, "no later token leaks back", essential=True, excusable=False)
def test_later_tokens_move_earlier_logits_at_most_1e_4(subject):
    """No position sees a later token."""
    assert measured(subject.future_leak()) <= 1e-4


@claim("bottleneck.own_switch", CLAIM_1, "its own switch zeroes only Bs", core=True, optional=True)
def test_its_own_switch_differs_from_zeroing_bs_at_most_1e_4(subject):
    """The model's own ops-off switch zeroes Bs and does nothing else."""
    assert measured(subject.switch_gap()) <= 1e-4


@claim(
    "bottleneck.native_ppl",
    CLAIM_1,
    "perplexity, intact",
    core=True,
    unit="perplexity",
    cuts=["native"],
)
def test_native_perplexity_is_as_stated(subject, expected):
    """The intact model has the stated perplexity."""
    assert subject.score().perplexity == expected


@claim(
    "bottleneck.ops_off_ppl",
    CLAIM_1,
    "perplexity, operators zeroed",
    core=True,
    unit="perplexity",
    cuts=["ops_off"],
)
def test_ops_off_perplexity_is_as_stated(subject, expected):
    """With its operators zeroed, the model has the stated perplexity."""
    assert subject.score("ops_off").perplexity == expected


@claim(
    "bottleneck.ratio",
    CLAIM_1,
    "perplexity, zeroed over intact",
    core=True,
    unit="ratio",
    cuts=["native", "ops_off"],
)
def test_ratio_of_the_two_is_as_stated(subject, expected):
    """Zeroing the operators multiplies perplexity by the stated factor."""
    assert subject.ratio("ops_off") == expected
