"""§5: the scan is a tape that can be run backwards, because each rotor has an exact inverse.

The model card's coverage table lists the reversible tape, but no evaluation of it is released. The
protocol here is ours and decides no claim.
"""

from cl33.api import claim, experiments

PART = "§5"


@claim("tape.error", PART, "error after undoing a row", kind="experiment", optional=True)
def test_error_after_undoing_a_whole_row(subject, expected):
    """Running a row's rotors forwards and then backwards gives the starting state again."""
    assert experiments.reversal(subject).final_error(expected.of) == expected


@claim("tape.longest", PART, "steps that can be undone", kind="experiment", optional=True)
def test_longest_tape_undone_to_a_thousandth(subject, expected):
    """Many steps of the scan can be undone to within a thousandth."""
    assert experiments.reversal(subject).longest(expected.of) == expected


@claim("tape.drift", PART, "rotor drift, steps", kind="experiment", optional=True)
def test_how_far_rotors_drift_from_preserving_eta(subject, expected):
    """Products of rotors still preserve the metric η, on which their inverse relies."""
    assert experiments.reversal(subject).drift(expected.of) == expected
