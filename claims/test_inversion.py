"""§7: the record can be inverted, and says more about a token than the text before it does.

The model card's coverage table gives 4.7 bits gained, 80.7 % of documents read verbatim, and
substituted tokens identified, all on a model that is not released. The protocols here are ours, so
their figures are reported and not judged.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import claim, experiments, inversion

if TYPE_CHECKING:
    from cl33.api import Decoding, Expected, Subject

PART = "§7"


@claim(
    "inversion.bits_gained", PART, "bits gained over the prefix", kind="experiment", cuts=["native"]
)
def test_bits_that_the_probe_gains_over_the_prefix(subject: Subject, expected: Expected) -> None:
    """The record tells more about a token than the text before it does."""
    decoding = subject.decode()
    expected.check(inversion.bits_gained(subject.score(), decoding))


@claim("inversion.verbatim_tokens", PART, "tokens read verbatim", kind="experiment")
def test_share_of_tokens_read_verbatim(decoding: Decoding, expected: Expected) -> None:
    """The probe reads most tokens back exactly."""
    expected.check(decoding.top1)


@claim(
    "inversion.verbatim_characters",
    PART,
    "characters read verbatim",
    kind="experiment",
    optional=True,
)
def test_share_of_characters_read_verbatim(subject: Subject, expected: Expected) -> None:
    """The tokens that are read back exactly hold most of the text's characters."""
    expected.check(experiments.verbatim_characters(subject))


@claim(
    "inversion.verbatim_passages",
    PART,
    "passages with no miss, length",
    kind="experiment",
    optional=True,
)
def test_share_of_passages_read_with_no_miss(decoding: Decoding, expected: Expected) -> None:
    """Whole passages are read back without one wrong token."""
    expected.check(inversion.verbatim_passages(decoding, expected.of))


@claim("inversion.substitution", PART, "a changed token", kind="experiment", optional=True)
def test_a_changed_token_is_named_and_the_prefix_kept(subject: Subject, expected: Expected) -> None:
    """When one token is replaced, the probe names the new one and reads the earlier ones alike."""
    expected.check(expected.choose(experiments.substitutions(subject)))


@claim(
    "inversion.neighbours", PART, "similarity to the true token", kind="experiment", optional=True
)
def test_misses_against_tokens_as_common(subject: Subject, expected: Expected) -> None:
    """A wrong reading lies nearer to the true token than other tokens that are as common."""
    embedding = subject.model.embedding
    expected.check(expected.choose(inversion.miss_similarities(subject.decode(), embedding)))
