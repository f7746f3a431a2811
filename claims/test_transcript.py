"""Claim 2: a probe that sees only the operators reads the text back."""

from pytest import mark

from cl33.api import Decoding, Expected, Figure, Subject


@mark.claim("transcript.top1")
def test_top1_of_source(decoding: Decoding, expected: Expected) -> None:
    expected.check(decoding.of_source(expected.of).top1)


@mark.claim("transcript.stored_card", optional=True)
def test_top1_is_what_the_probes_card_stores(
    subject: Subject, decoding: Decoding, expected: Expected
) -> None:
    measured, stored = decoding.of_source(expected.of).top1, subject.stored_top1(expected.of)
    gap = measured.distance(round(stored, 3), round(stored, 3))
    expected.check(Figure(gap, "rate"), f"top-1 is {measured:.4f}, and the card has {stored:.3f}")


@mark.claim("transcript.total_top1")
def test_top1_of_all_sources(decoding: Decoding, expected: Expected) -> None:
    expected.check(decoding.top1)


@mark.claim("transcript.total_top5")
def test_top5_of_all_sources(decoding: Decoding, expected: Expected) -> None:
    expected.check(decoding.top5)


@mark.claim("transcript.total_ce_bits")
def test_cross_entropy_in_bits(decoding: Decoding, expected: Expected) -> None:
    expected.check(decoding.ce_bits)


@mark.claim("transcript.floor")
def test_most_tokens_are_read_back(decoding: Decoding, expected: Expected) -> None:
    expected.check(decoding.top1)


@mark.claim("transcript.record_only")
def test_the_probe_sees_only_the_record(subject: Subject, expected: Expected) -> None:
    expected.check(subject.probe_side_channel(), "its output depends on the text last read")
