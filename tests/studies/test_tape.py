import math

import numpy as np
import pytest
import torch

from cl33.api import AuditError, Unsupported
from cl33.oplm import algebra
from cl33.studies.tape import Tape, tape_row

ETA = algebra.eta(torch.zeros(())).tolist()
TURNS = torch.tensor([ETA[i] == ETA[j] for i in range(6) for j in range(i + 1, 6)])


def rotors(planes, size, length=1024):
    random = torch.Generator().manual_seed(0)
    return algebra.exp(size * planes * torch.randn(length, 2, 15, generator=random))


def tape(*rows):
    return Tape(np.stack([tape_row(row) for row in rows]))


def test_pure_turns_come_back_from_any_length():
    found = tape(rotors(TURNS, 1))
    assert found.longest("fp32") == found.longest("float64") == 1024
    assert found.final_error("float64") < 1e-12 < found.final_error("fp32") < 1e-3
    assert found.drift("1") < 1e-5 and found.final_error("fp32").curve[-1][0] == 1024


@pytest.mark.parametrize(("precision", "rounding"), [("fp32", 2**-24), ("float64", 2**-53)])
def test_a_steady_boost_is_lost_when_its_stretch_has_used_up_the_digits(precision, rounding):
    """L boosts of rapidity 1/2 stretch one direction over another by e^L."""
    one_plane = torch.eye(15)[int((~TURNS).nonzero()[0])]
    found = tape(algebra.exp(0.5 * one_plane).expand(64, 2, 6, 6))
    assert found.longest(precision) == pytest.approx(math.log(1e-3 / rounding), abs=3)
    assert found.final_error(precision) > 0.1


def test_matrices_that_are_not_rotors_are_caught_and_the_worst_row_counts():
    sound = rotors(TURNS, 1, 40)
    bent = sound.clone()
    bent[10, :, 0] *= 1.1
    found = tape(sound, bent)
    assert found.longest("fp32") == found.longest("float64") == 10
    assert found.drift("1") > 0.03 and tape(sound).drift("32") < 1e-4


def test_a_rotor_that_is_not_finite_gives_no_figure():
    broken = rotors(TURNS, 1, 8)
    broken[7, 0, 0, 0] = torch.nan
    found = tape(broken)
    assert all(
        map(math.isnan, (found.longest("fp32"), found.final_error("float64"), found.drift("1")))
    )
    with pytest.raises(Unsupported, match="fewer than 32"):
        found.drift("32")
    with pytest.raises(AuditError, match="fp32 or float64"):
        found.longest("fp16")


def test_rows_that_go_together_get_the_figures_that_they_get_alone():
    rotors = algebra.exp(torch.randn(3, 20, 2, 15, generator=torch.Generator().manual_seed(0)))
    rotors[1, 7, 0] = torch.nan
    alone = np.stack([tape_row(row) for row in rotors])
    np.testing.assert_array_equal(tape_row(rotors), alone)
    assert np.isfinite(alone[[0, 2]]).all()
