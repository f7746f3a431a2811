"""§5, the reversible tape. No evaluation of it is released, and the protocol is ours."""

from pytest import mark

from cl33.api import Expected, Subject
from cl33.runtime.experiments import reversal


@mark.claim("tape.error", optional=True)
def test_error_after_undoing_a_whole_row(subject: Subject, expected: Expected) -> None:
    expected.check(reversal(subject).final_error(expected.of))


@mark.claim("tape.longest", optional=True)
def test_longest_tape_undone_to_a_thousandth(subject: Subject, expected: Expected) -> None:
    expected.check(reversal(subject).longest(expected.of))


@mark.claim("tape.drift", optional=True)
def test_how_far_rotors_drift_from_preserving_eta(subject: Subject, expected: Expected) -> None:
    expected.check(reversal(subject).drift(expected.of))
