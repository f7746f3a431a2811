"""What Claim 1's ratio should be read against. Zero is a value that the model never saw."""

from collections.abc import Callable

from pytest import mark

from cl33.api import Expected, Figure, Slice, Subject, Unsupported
from cl33.measure.yardsticks import unigram_perplexity

PLAIN_TRANSFORMER = "distilbert/distilgpt2"


@mark.claim("control.cut", cuts=["native", "of"], optional=True)
def test_perplexity_over_native_with_another_damage(subject: Subject, expected: Expected) -> None:
    expected.check(subject.ratio(expected.of))


@mark.claim("control.zero_jump", cuts=["ops_off", "of"])
def test_exact_zero_against_almost_zero(subject: Subject, expected: Expected) -> None:
    expected.check(subject.score("ops_off").perplexity / subject.score(expected.of).perplexity)


@mark.claim("control.unigram")
def test_perplexity_of_token_frequencies_alone(rows: Slice, expected: Expected) -> None:
    expected.check(unigram_perplexity(rows.ids))


@mark.claim("control.uniform")
def test_perplexity_of_a_uniform_guess(subject: Subject, expected: Expected) -> None:
    expected.check(Figure(subject.model.vocab_size, "perplexity"))


@mark.claim("control.plain_transformer", optional=True)
@mark.usefixtures("slow_control")
def test_a_model_without_operators_with_its_last_state_damaged(
    subject: Subject, hub_subject: Callable[[str, str], Subject], expected: Expected
) -> None:
    plain = hub_subject(PLAIN_TRANSFORMER, str(subject.device)).on(subject.slice)
    if subject.slice.ids.max() >= plain.model.vocab_size:
        raise Unsupported(f"the slice has ids that {PLAIN_TRANSFORMER} does not")
    expected.check(plain.ratio(expected.choose({"zeroed": "ops_off", "averaged": "Bs_mean"})))
