"""§9: the Jacobian lens shows how context reaches the output through the operators.

The model card's coverage table lists the lens, but no script for it is released. This is our own
reading of the name and decides no claim.
"""

from cl33.api import claim, experiments

PART = "§9"


@claim("lens.stream", PART, "share of the sensitivity", kind="experiment", optional=True)
def test_share_of_the_sensitivity_in_a_stream(subject, expected):
    """Each stream of the record carries a share of what moves the prediction."""
    assert experiments.lens_share(subject, expected.of) == expected


@claim("lens.distance", PART, "share, by tokens back", kind="experiment", optional=True)
def test_share_of_the_sensitivity_at_a_distance(subject, expected):
    """The operators of earlier positions carry a share of what moves the prediction."""
    assert experiments.lens_share(subject, expected.of) == expected
