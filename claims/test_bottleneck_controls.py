"""Controls for Claim 1: what the ratio in the model card's table should be read against.

The model card makes none of these claims. Zero is a value that the model never saw in training, so
we also measure gentler damage, simple guesses, and a model that has no operators.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import CLAIM_1, CUT_NAMED_BY_ENTRY, Figure, claim, yardsticks

if TYPE_CHECKING:
    from collections.abc import Callable

    from cl33.api import Expected, Slice, Subject

PLAIN_TRANSFORMER = "distilbert/distilgpt2"
LAST_STATE = {"zeroed": "zero:transformer.ln_f", "averaged": "mean:transformer.ln_f"}


@claim(
    "control.cut",
    CLAIM_1,
    "perplexity ratio",
    kind="control",
    cuts=["native", CUT_NAMED_BY_ENTRY],
    optional=True,
)
def test_perplexity_over_native_with_another_damage(subject: Subject, expected: Expected) -> None:
    """Other damage to the record shows how much of the ratio is owed to the zero itself."""
    expected.check(subject.ratio(expected.of))


@claim(
    "control.zero_jump",
    CLAIM_1,
    "exact zero against almost zero",
    kind="control",
    cuts=["ops_off", CUT_NAMED_BY_ENTRY],
)
def test_exact_zero_against_almost_zero(subject: Subject, expected: Expected) -> None:
    """Operators at exactly zero should be about as bad as operators close to zero."""
    expected.check(subject.score("ops_off").perplexity / subject.score(expected.of).perplexity)


@claim("control.unigram", CLAIM_1, "perplexity of token counts alone", kind="control")
def test_perplexity_of_token_frequencies_alone(rows: Slice, expected: Expected) -> None:
    """Token frequencies alone give the perplexity of a model that ignores all context."""
    expected.check(yardsticks.unigram_perplexity(rows.ids))


@claim("control.uniform", CLAIM_1, "perplexity of a blind guess", kind="control")
def test_perplexity_of_a_uniform_guess(subject: Subject, expected: Expected) -> None:
    """A blind guess has the size of the vocabulary as its perplexity."""
    expected.check(Figure(subject.model.vocab_size, "perplexity"))


@claim(
    "control.plain_transformer",
    CLAIM_1,
    "distilgpt2's ratio, last state",
    kind="control",
    optional=True,
)
def test_a_model_without_operators_with_its_last_state_damaged(
    slow_control: None,
    subject: Subject,
    hub_subject: Callable[[str, str], Subject],
    expected: Expected,
) -> None:
    """A plain transformer with its last hidden state damaged shows what any model would lose."""
    plain = hub_subject(PLAIN_TRANSFORMER, str(subject.device))
    expected.check(yardsticks.ratio_of_another_model(subject, plain, expected.choose(LAST_STATE)))
