"""Stage 4: the model takes its identity from a record that is pinned before the conversation's.

The model card describes that training in one line, and no evaluation of it is released. The
protocol here is ours and decides no claim.
"""

from cl33.api import claim, persona

PART = "Stage 4"


@claim("persona.pinned", PART, "gives the pinned name", kind="experiment", optional=True)
def test_gives_the_name_of_a_persona_never_trained_on(subject, expected):
    """Asked for its name, the model gives the one in the pinned record."""
    assert persona.naming_rate(subject, "pinned") == expected


@claim("persona.swapped", PART, "follows a swapped record", kind="experiment", optional=True)
def test_gives_the_other_name_when_the_record_is_swapped(subject, expected):
    """With another record swapped in, the model gives that name and not the one it just said."""
    assert persona.naming_rate(subject, "swapped") == expected


@claim("persona.contradicted", PART, "resists the user", kind="experiment", optional=True)
def test_keeps_its_name_when_the_user_says_otherwise(subject, expected):
    """The model keeps the pinned name when a user's turn gives it another."""
    assert persona.naming_rate(subject, "contradicted") == expected
