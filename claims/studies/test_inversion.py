"""§7: the record can be inverted, and says more about a token than the text before it does.

The model card's coverage table gives 4.7 bits gained, 80.7 % of documents read verbatim, and
substituted tokens identified, all on a model that is not released. The protocols here are ours
and decide no claim.
"""

from cl33.api import claim, experiments, inversion

PART = "§7"


@claim("inversion.bits_gained", PART, "bits gained over the prefix", kind="experiment")
def test_bits_that_the_probe_gains_over_the_prefix(subject, expected):
    """The record tells more about a token than the text before it does."""
    decoding = subject.decode()
    assert inversion.bits_gained(subject.score(), decoding) == expected


@claim("inversion.verbatim_tokens", PART, "tokens read verbatim", kind="experiment")
def test_share_of_tokens_read_verbatim(decoding, expected):
    """The probe reads most tokens back exactly."""
    assert decoding.top1 == expected


@claim(
    "inversion.verbatim_characters",
    PART,
    "characters read verbatim",
    kind="experiment",
    optional=True,
)
def test_share_of_characters_read_verbatim(subject, expected):
    """The tokens that are read back exactly hold most of the text's characters."""
    assert experiments.verbatim_characters(subject) == expected


@claim(
    "inversion.verbatim_passages",
    PART,
    "passages with no miss, length",
    kind="experiment",
    optional=True,
)
def test_share_of_passages_read_with_no_miss(decoding, expected):
    """Whole passages are read back without one wrong token."""
    assert inversion.verbatim_passages(decoding, expected.of) == expected


@claim("inversion.substitution", PART, "a changed token", kind="experiment", optional=True)
def test_a_changed_token_is_named_and_the_prefix_kept(subject, expected):
    """When one token is replaced, the probe names the new one and reads the earlier ones alike."""
    assert expected.choose(experiments.substitutions(subject)) == expected


@claim(
    "inversion.neighbours", PART, "similarity to the true token", kind="experiment", optional=True
)
def test_misses_against_tokens_as_common(subject, expected):
    """A wrong reading lies nearer to the true token than other tokens that are as common."""
    embedding = subject.model.embedding
    assert expected.choose(inversion.miss_similarities(subject.decode(), embedding)) == expected
