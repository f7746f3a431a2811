"""Controls for Claim 2: what the rates on the model card should be read against.

The model card makes none of these claims. They show what guessing achieves, which stream and which
tokens the probe relies on, and whether an untrained emitter is just as readable.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import CLAIM_2, claim, probe_refit, yardsticks

if TYPE_CHECKING:
    from cl33.api import Decoding, Expected, Slice, Subject


@claim("control.majority", CLAIM_2, "top-1 of the commonest token", kind="control")
def test_top1_of_always_naming_the_commonest_token(rows: Slice, expected: Expected) -> None:
    """Always naming the commonest token gives the rate of a probe that reads nothing."""
    expected.check(yardsticks.majority_rate(rows.ids))


@claim("control.shuffled", CLAIM_2, "top-1, records shuffled", kind="control")
def test_top1_with_records_shuffled_across_positions(
    decoding: Decoding, expected: Expected
) -> None:
    """Given the record of another position, the probe should be right only by chance."""
    expected.check(yardsticks.shuffled_top1(decoding))


@claim("control.stream", CLAIM_2, "top-1", kind="control")
def test_top1_with_two_streams_at_their_means(subject: Subject, expected: Expected) -> None:
    """One stream alone shows how much the probe relies on it."""
    expected.check(subject.decode(expected.of).top1)


@claim(
    "control.frequency", CLAIM_2, "top-1, by times a token occurs", kind="control", optional=True
)
def test_top1_by_how_often_a_token_occurs(decoding: Decoding, expected: Expected) -> None:
    """The rate on rare tokens shows whether the probe reads only the common ones."""
    expected.check(yardsticks.top1_by_frequency(decoding, expected.of))


@claim("control.unseen", CLAIM_2, "top-1 on tokens never seen", kind="control", optional=True)
def test_top1_on_tokens_the_probe_never_saw(subject: Subject, expected: Expected) -> None:
    """The rate on tokens that the probe never trained on shows whether it only memorised."""
    expected.check(yardsticks.top1_on_unseen_tokens(subject))


# The probe is trained during the run, and training takes another path on another device.
@claim(
    "control.refit",
    CLAIM_2,
    "top-1 of a new probe, emitter",
    kind="control",
    optional=True,
    same_on_every_device=False,
)
def test_top1_of_one_probe_recipe_on_each_emitter(
    slow_control: None, subject: Subject, expected: Expected
) -> None:
    """One small probe, fitted to a trained and an untrained emitter, shows what training adds."""
    untrained = expected.choose({"trained": False, "untrained": True})
    expected.check(probe_refit.refitted_top1(subject, untrained))
