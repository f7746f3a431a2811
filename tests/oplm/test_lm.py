import pytest
import torch

from cl33.models.config import PUBLISHED_PROBE_SHAPE, PUBLISHED_SHAPE
from cl33.models.designs import OperatorLM
from cl33.oplm import algebra
from cl33.oplm.probe import Probe
from cl33.oplm.readout import scan
from cl33.oplm.record import shuffled_order
from tests.support import TINY, markov_rows, tiny_model


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_the_published_shape_is_one_config():
    with torch.device("meta"):
        model, probe = OperatorLM(PUBLISHED_SHAPE), Probe(PUBLISHED_PROBE_SHAPE)
    assert count(model) == pytest.approx(236e6, rel=0.005)
    assert model.embedding.numel() + model.lm_head.weight.numel() == pytest.approx(149e6, rel=0.005)
    assert model.emitter.streams.out_features == probe.record_width == 1440
    assert 2 * count(probe) == pytest.approx(211_878_933, rel=1e-4)


def test_the_scan_applies_rotors_in_order_and_stays_bounded():
    model = tiny_model()
    record = model.emit(torch.from_numpy(markov_rows(1, 5, 0)))
    rotors, state = model.rotors(record), model.readout.start[1]
    for rotor in rotors[0, :, 1]:
        state = rotor @ state
    torch.testing.assert_close(scan(rotors, model.readout.start)[0, -1, 1], state / state.norm())
    assert scan(rotors.repeat(1, 400, 1, 1, 1), model.readout.start).isfinite().all()


@pytest.mark.parametrize("cut", ["scan_pinned", "scan_shuffled", "eta_off"])
def test_an_inner_cut_leaves_the_towers_view_of_bs(cut):
    model, seen = tiny_model(), []
    model.readout.tower.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    record = model.emit(torch.from_numpy(markov_rows(2, 9, 0)))
    model.read(record)
    model.read(record, cut)
    assert not seen[0].equal(seen[1])
    assert seen[1].unflatten(-1, (2, -1))[..., -15:].equal(record.Bs)


def test_the_shuffle_is_a_fixed_permutation():
    assert shuffled_order(50).equal(shuffled_order(50))
    assert shuffled_order(50).tolist() != list(range(50)) == sorted(shuffled_order(50).tolist())


def test_the_scales_bound_the_record_and_a_rotor_is_its_exact_exponential():
    model = OperatorLM(TINY.model_copy(update={"boost_scale": 0.005, "rotation_scale": 0.1}))
    model.emitter.streams.weight.data *= 1000  # Every coefficient now reaches its bound.
    record = model.emit(torch.from_numpy(markov_rows(2, 9, 0)))
    basis = algebra.generators(record.Bs)
    is_boost = (basis == basis.mT).all(-1).all(-1)
    torch.testing.assert_close(record.Bs.abs().amax((0, 1, 2)), torch.where(is_boost, 0.005, 0.1))
    rotors = torch.matrix_exp(algebra.generator(record.Bs))
    torch.testing.assert_close(model.rotors(record), rotors)
    states = model.readout.states(record.Bs, model.readout.start)
    torch.testing.assert_close(states, scan(rotors, model.readout.start))


@pytest.mark.parametrize("attention", ["states", "record"])
def test_a_centred_model_guesses_blindly_without_bs_and_has_no_jump_at_zero(attention):
    torch.manual_seed(0)
    model = OperatorLM(TINY.model_copy(update={"centred": True, "attention": attention}))
    record = model.emit(torch.randint(67, (2, 9)))
    intact, faint, zeroed = (
        model.head(model.read(record._replace(Bs=scale * record.Bs))).abs().max()
        for scale in (1, 1e-3, 0)
    )
    assert zeroed < 1e-4 * intact < faint < 1e-2 * intact
