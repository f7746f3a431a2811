"""What Claim 2's accuracy should be read against."""

from pytest import mark

from cl33.api import Decoding, Expected, Slice, Subject
from cl33.measure import yardsticks


@mark.claim("control.majority")
def test_top1_of_always_naming_the_commonest_token(rows: Slice, expected: Expected) -> None:
    expected.check(yardsticks.majority_rate(rows.ids))


@mark.claim("control.shuffled")
def test_top1_with_records_shuffled_across_positions(
    decoding: Decoding, expected: Expected
) -> None:
    expected.check(yardsticks.shuffled_top1(decoding))


@mark.claim("control.stream")
def test_top1_with_two_streams_at_their_means(subject: Subject, expected: Expected) -> None:
    expected.check(subject.decode(expected.of).top1)


@mark.claim("control.frequency", optional=True)
def test_top1_by_how_often_a_token_occurs(decoding: Decoding, expected: Expected) -> None:
    expected.check(yardsticks.top1_by_frequency(decoding, expected.of))


@mark.claim("control.unseen", optional=True)
def test_top1_on_tokens_the_probe_never_saw(subject: Subject, expected: Expected) -> None:
    unseen = subject.unseen_by_probe()
    expected.check(subject.decode().top1_among(unseen))


@mark.claim("control.refit", optional=True)
@mark.usefixtures("slow_control")
def test_top1_of_one_probe_recipe_on_each_emitter(subject: Subject, expected: Expected) -> None:
    from cl33.train.probe_refit import refitted_top1

    expected.check(refitted_top1(subject, expected.choose({"trained": False, "untrained": True})))
