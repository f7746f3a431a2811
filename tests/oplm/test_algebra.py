import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cl33.oplm import algebra


def tensors(size, limit=2.0):
    return arrays(np.float64, size, elements=st.floats(-limit, limit)).map(torch.from_numpy)


ETA = torch.diag(torch.tensor(algebra.SIGNATURE, dtype=torch.float64))
EYE = torch.eye(6, dtype=torch.float64)


def test_the_generators_are_a_basis_of_so33():
    basis = algebra.generators(EYE)
    assert torch.linalg.matrix_rank(basis.flatten(1)) == 15
    assert not (basis.mT @ ETA + ETA @ basis).any()


@given(tensors(15))
def test_a_rotor_keeps_the_metric_and_has_unit_determinant(bivector):
    rotor = algebra.exp(bivector)
    torch.testing.assert_close(rotor.T @ ETA @ rotor, ETA, atol=1e-7, rtol=0)
    assert torch.linalg.det(rotor).item() == pytest.approx(1, abs=1e-7)
    torch.testing.assert_close(algebra.inverse(rotor) @ rotor, EYE, atol=1e-7, rtol=0)


def test_zero_gives_exactly_the_identity():
    assert algebra.exp(torch.zeros(15)).equal(torch.eye(6))


@given(tensors(15), tensors(15))
def test_the_bracket_closes(a, b):
    x, y = algebra.generator(a), algebra.generator(b)
    bracket, basis = x @ y - y @ x, algebra.generators(EYE)
    torch.testing.assert_close(algebra.generator((basis * bracket).sum((1, 2)) / 2), bracket)


@given(tensors(15))
def test_the_exponential_is_scipys(bivector):
    truth = torch.from_numpy(scipy.linalg.expm(algebra.generator(bivector).numpy()))
    scale = truth.abs().max()
    assert (algebra.exp(bivector) - truth).abs().max() < 1e-12 * scale
    assert (algebra.exp(bivector.float()) - truth).abs().max() < 1e-5 * scale


def test_a_rotor_does_not_depend_on_its_batch_and_is_never_half_precision():
    batch = torch.randn(50, 15, generator=torch.Generator().manual_seed(0))
    batch[0] *= 0.01
    torch.testing.assert_close(algebra.exp(batch)[0], algebra.exp(batch[0]), atol=1e-7, rtol=0)
    assert algebra.exp(batch.half()).equal(algebra.exp(batch.half().float()))


@pytest.fixture(scope="module")
def basis_vectors():
    kingdon = pytest.importorskip("kingdon")
    space = kingdon.Algebra(signature=[int(sign) for sign in algebra.SIGNATURE])
    return [space.vector(row.tolist()) for row in EYE]


def coefficient(multivector, blade):
    (key,) = blade.filter().keys()
    return dict(multivector.items()).get(key, 0) * dict(blade.items())[key]


def test_generators_act_as_kingdons_contraction(basis_vectors):
    for matrix, (i, j) in zip(algebra.generators(EYE), algebra.PLANES, strict=True):
        plane = basis_vectors[i] ^ basis_vectors[j]
        images = [plane | vector for vector in basis_vectors]
        assert matrix.tolist() == [[coefficient(im, row) for im in images] for row in basis_vectors]


@given(a=tensors(6), b=tensors(6))
def test_the_wedge_is_kingdons(basis_vectors, a, b):
    space = basis_vectors[0].algebra
    product = space.vector(a.tolist()) ^ space.vector(b.tolist())
    truth = [coefficient(product, basis_vectors[i] ^ basis_vectors[j]) for i, j in algebra.PLANES]
    assert algebra.wedge(a, b).tolist() == pytest.approx(truth)


@given(tensors(15, 0.5), tensors(6), tensors(6))
def test_the_wedge_turns_with_its_vectors(bivector, a, b):
    rotor = algebra.exp(bivector)
    turned = algebra.generator(algebra.wedge(rotor @ a, rotor @ b))
    original = algebra.generator(algebra.wedge(a, b))
    torch.testing.assert_close(turned, rotor @ original @ algebra.inverse(rotor))
