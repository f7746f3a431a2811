"""Claim 2: a probe that sees only the operators reads the text back.

The model card's section on Claim 2 says that a small MLP, given one position's record, names that
position's token about 86 times in 100. It prints the rate for each of six released sources, and
their totals. The floor of 0.8 is our threshold for a readable transcript.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import CLAIM_2, Figure, claim

if TYPE_CHECKING:
    from cl33.api import Decoding, Expected, Subject

READ_BACK = "whether the probe reads the text back"


@claim(
    "transcript.floor",
    CLAIM_2,
    "most tokens are read back (top-1)",
    decisive=True,
    core=True,
    essential=READ_BACK,
)
def test_most_tokens_are_read_back(decoding: Decoding, expected: Expected) -> None:
    """The probe names the right token at least as often as the threshold."""
    expected.check(decoding.top1)


@claim(
    "transcript.record_only",
    CLAIM_2,
    "the probe sees nothing else",
    decisive=True,
    core=True,
    essential="whether the probe sees only the operators",
    excusable=False,
    limit=1e-4,
)
def test_the_probe_sees_only_the_record(subject: Subject, expected: Expected) -> None:
    """The probe gets nothing but the operators."""
    expected.check(subject.probe_side_channel(), "its output depends on the text last read")


@claim("transcript.top1", CLAIM_2, "top-1", core=True, decimals=3)
def test_top1_of_source(decoding: Decoding, expected: Expected) -> None:
    """On one source of text, the probe names the right token at the stated rate."""
    expected.check(decoding.of_source(expected.of).top1)


@claim(
    "transcript.stored_card", CLAIM_2, "top-1 matches the stored score", core=True, optional=True
)
def test_top1_is_what_the_probes_card_stores(
    subject: Subject, decoding: Decoding, expected: Expected
) -> None:
    """On one source of text, the probe scores what its own file says that it scored."""
    measured, stored = decoding.of_source(expected.of).top1, subject.stored_top1(expected.of)
    gap = measured.distance(round(stored, 3), round(stored, 3))
    expected.check(Figure(gap, "rate"), f"top-1 is {measured:.4f}, and its file has {stored:.3f}")


@claim("transcript.total_top1", CLAIM_2, "top-1, all sources", core=True, essential=READ_BACK)
def test_top1_of_all_sources(decoding: Decoding, expected: Expected) -> None:
    """Over all sources, the probe names the right token at the stated rate."""
    expected.check(decoding.top1)


@claim("transcript.total_top5", CLAIM_2, "top-5, all sources", core=True)
def test_top5_of_all_sources(decoding: Decoding, expected: Expected) -> None:
    """Over all sources, the right token is among the probe's first five at the stated rate."""
    expected.check(decoding.top5)


@claim("transcript.total_ce_bits", CLAIM_2, "cross-entropy in bits", core=True)
def test_cross_entropy_in_bits(decoding: Decoding, expected: Expected) -> None:
    """Over all sources, the probe has the stated cross-entropy."""
    expected.check(decoding.ce_bits)
