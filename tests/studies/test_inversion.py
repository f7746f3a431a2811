import math

import numpy as np
import pytest
import torch

from cl33.api import AuditError, Decoding, Unsupported
from cl33.measure.decoding import SUMS
from cl33.measure.scoring import Score
from cl33.studies import inversion


def table(guesses, **sums):
    rows = np.pad(np.array(guesses, float), ((0, 0), (len(SUMS), 0)))
    for name, value in sums.items():
        rows[:, SUMS.index(name)] = value
    return rows


def reading(ids, guesses, **sums):
    return Decoding(table(guesses, **sums), np.array(ids))


def test_bits_gained_leave_out_the_position_that_has_no_prefix():
    bit = math.log(2)
    score = Score(np.array([2 * 7 * bit]), np.array([2.0]))
    decoding = reading([[1, 2, 3]], [[1, 2, 3]], nats=(100 + 2 * 2) * bit, first_nats=100 * bit)
    assert inversion.bits_gained(score, decoding) == pytest.approx(7 - 2)


def test_one_miss_weighs_differently_in_characters_and_in_passages():
    decoding = reading([[0, 1, 2, 3, 0], [0, 0, 1, 1, 2]], [[0, 1, 2, 0, 0], [0, 0, 1, 1, 2]])
    assert inversion.verbatim_characters(decoding, np.array([1, 1, 2, 9])) == 11 / 20
    shares = [inversion.verbatim_passages(decoding, length) for length in ("1", "2", "row")]
    assert shares == [9 / 10, 3 / 4, 1 / 2]
    with pytest.raises(Unsupported, match="no passage of 6"):
        inversion.verbatim_passages(decoding, "6")
    with pytest.raises(AuditError, match="not a passage's length"):
        inversion.verbatim_passages(decoding, "0")


IDS = torch.arange(120).view(6, 20)
READERS = {
    "faithful": (lambda texts: texts, (1, 1, 1)),
    "has the slice by heart": (lambda texts: texts[:1].expand_as(texts), (0, 1, 0)),
    "looks ahead": (
        lambda texts: torch.cat([texts.sum(1, keepdim=True), texts[:, 1:]], 1),
        (1, 0, 0),
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_substitution_tells_a_faithful_reader_from_faulty_ones(name):
    read, truth = READERS[name]
    counts = [
        inversion.substitute(IDS, row, lambda texts: table(read(texts).numpy())) for row in range(6)
    ]
    assert tuple(inversion.substitution_rates(np.stack(counts)).values()) == truth


def test_substitution_needs_two_tokens_and_a_finite_reading():
    with pytest.raises(Unsupported):
        inversion.substitute(0 * IDS, 0, table)
    assert np.isnan(
        inversion.substitute(IDS, 0, lambda texts: table(texts.numpy(), nats=np.nan))
    ).all()


# Tokens 2k and 2k + 1 are twins with one embedding. All others are at right angles.
TWINS = torch.eye(4).repeat_interleave(2, 0)


@pytest.mark.parametrize(("flip", "misses", "matched"), [(1, 1, 0), (2, 0, 1 / 6)])
def test_misses_that_are_twins_and_misses_that_are_not(flip, misses, matched):
    ids = np.arange(8)[None]
    found = inversion.miss_similarities(reading(ids, ids ^ flip), TWINS)
    assert [*found.values()] == pytest.approx([misses, matched, misses - matched])


def test_guessing_common_tokens_that_are_near_everything_gains_no_lead():
    embedding = torch.cat([torch.ones(2, 4), torch.eye(4)])
    ids = np.array([[0] * 8 + [1] * 8 + [2, 3, 4, 5]])
    found = inversion.miss_similarities(reading(ids, np.where(ids > 1, 0, ids)), embedding)
    assert (found["misses"], found["lead"]) == pytest.approx((0.5, 0))
    with pytest.raises(Unsupported, match="no miss"):
        inversion.miss_similarities(reading(ids, ids), embedding)
