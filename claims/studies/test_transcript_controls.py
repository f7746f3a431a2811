"""Controls for Claim 2: what the rates on the model card should be read against.

The model card makes none of these claims. They show what guessing achieves, which stream and which
tokens the probe relies on, and whether an untrained emitter is just as readable.
"""

from cl33.api import CLAIM_2, claim, probe_refit, yardsticks


@claim("control.majority", CLAIM_2, "top-1 of the commonest token", kind="control")
def test_top1_of_always_naming_the_commonest_token(rows, expected):
    """Always naming the commonest token gives the rate of a probe that reads nothing."""
    assert yardsticks.majority_rate(rows.ids) == expected


@claim("control.shuffled", CLAIM_2, "top-1, records shuffled", kind="control")
def test_top1_with_records_shuffled_across_positions(decoding, expected):
    """Given the record of another position, the probe should be right only by chance."""
    assert yardsticks.shuffled_top1(decoding) == expected


@claim("control.stream", CLAIM_2, "top-1", kind="control")
def test_top1_with_two_streams_at_their_means(subject, expected):
    """One stream alone shows how much the probe relies on it."""
    assert subject.decode(expected.of).top1 == expected


@claim(
    "control.frequency", CLAIM_2, "top-1, by times a token occurs", kind="control", optional=True
)
def test_top1_by_how_often_a_token_occurs(decoding, expected):
    """The rate on rare tokens shows whether the probe reads only the common ones."""
    assert yardsticks.top1_by_frequency(decoding, expected.of) == expected


@claim("control.unseen", CLAIM_2, "top-1 on tokens never seen", kind="control", optional=True)
def test_top1_on_tokens_the_probe_never_saw(subject, expected):
    """The rate on tokens that the probe never trained on shows whether it only memorised."""
    assert yardsticks.top1_on_unseen_tokens(subject) == expected


@claim("control.refit", CLAIM_2, "top-1 of a new probe, emitter", kind="control", optional=True)
def test_top1_of_one_probe_recipe_on_each_emitter(slow_control, subject, expected):
    """One small probe, fitted to a trained and an untrained emitter, shows what training adds."""
    untrained = expected.choose({"trained": False, "untrained": True})
    assert probe_refit.refitted_top1(subject, untrained) == expected
