"""Controls for Claim 1: what the ratio in the model card's table should be read against.

The model card makes none of these claims. Zero is a value that the model never saw in training, so
we also measure gentler damage, simple guesses, and a model that has no operators.
"""

from cl33.api import CLAIM_1, CUT_NAMED_BY_ENTRY, Figure, claim, yardsticks

PLAIN_TRANSFORMER = "distilbert/distilgpt2"
LAST_STATE = {"zeroed": "zero:transformer.ln_f", "averaged": "mean:transformer.ln_f"}


@claim(
    "control.cut",
    CLAIM_1,
    "perplexity ratio",
    kind="control",
    cuts=[CUT_NAMED_BY_ENTRY],
    optional=True,
)
def test_perplexity_ratio_under_other_damage(subject, expected):
    """Other damage to the record shows how much of the ratio is owed to the zero itself."""
    assert subject.ratio(expected.of) == expected


@claim(
    "control.zero_jump",
    CLAIM_1,
    "exact zero against almost zero",
    kind="control",
    cuts=["ops_off", CUT_NAMED_BY_ENTRY],
)
def test_exact_zero_against_almost_zero(subject, expected):
    """Operators at exactly zero should be about as bad as operators close to zero."""
    assert subject.score("ops_off").perplexity / subject.score(expected.of).perplexity == expected


@claim("control.unigram", CLAIM_1, "perplexity of token counts alone", kind="control")
def test_perplexity_of_token_frequencies_alone(rows, expected):
    """Token frequencies alone give the perplexity of a model that ignores all context."""
    assert yardsticks.unigram_perplexity(rows.ids) == expected


@claim("control.uniform", CLAIM_1, "perplexity of a blind guess", kind="control")
def test_perplexity_of_a_uniform_guess(subject, expected):
    """A blind guess has the size of the vocabulary as its perplexity."""
    assert Figure(subject.model.vocab_size, "perplexity") == expected


@claim(
    "control.plain_transformer",
    CLAIM_1,
    "distilgpt2's ratio, last state",
    kind="control",
    optional=True,
)
def test_a_model_without_operators_with_its_last_state_damaged(
    slow_control, subject, hub_subject, expected
):
    """A plain transformer with its last hidden state damaged shows what any model would lose."""
    plain = hub_subject(PLAIN_TRANSFORMER, str(subject.device))
    ratio = yardsticks.ratio_of_another_model(subject, plain, expected.choose(LAST_STATE))
    assert ratio == expected
