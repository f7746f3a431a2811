"""§7, the inversion battery. The paper's model for it is not released; the protocols are ours."""

from pytest import mark

from cl33.api import Decoding, Expected, Subject
from cl33.measure import inversion
from cl33.runtime import experiments


@mark.claim("inversion.bits_gained", cuts=["native"])
def test_bits_that_the_probe_gains_over_the_prefix(subject: Subject, expected: Expected) -> None:
    decoding = subject.decode()
    expected.check(inversion.bits_gained(subject.score(), decoding))


@mark.claim("inversion.verbatim_tokens")
def test_share_of_tokens_read_verbatim(decoding: Decoding, expected: Expected) -> None:
    expected.check(decoding.top1)


@mark.claim("inversion.verbatim_characters", optional=True)
def test_share_of_characters_read_verbatim(subject: Subject, expected: Expected) -> None:
    expected.check(experiments.verbatim_characters(subject))


@mark.claim("inversion.verbatim_passages", optional=True)
def test_share_of_passages_read_with_no_miss(decoding: Decoding, expected: Expected) -> None:
    expected.check(inversion.verbatim_passages(decoding, expected.of))


@mark.claim("inversion.substitution", optional=True)
def test_a_changed_token_is_named_and_the_prefix_kept(subject: Subject, expected: Expected) -> None:
    expected.check(expected.choose(experiments.substitutions(subject)))


@mark.claim("inversion.neighbours", optional=True)
def test_misses_against_tokens_as_common(subject: Subject, expected: Expected) -> None:
    embedding = subject.model.embedding
    expected.check(expected.choose(inversion.miss_similarities(subject.decode(), embedding)))
