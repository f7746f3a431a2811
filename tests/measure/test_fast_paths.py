"""Each shortcut gives the plain answer, or gives way."""

import pytest
import torch
import torch.nn.functional as F

from cl33.api import open_bundle
from cl33.measure import backend
from cl33.measure.exponentials import KEPT, SharedExponentials
from cl33.models.probe import Probe


def test_a_back_end_that_rounds_coarsely_gives_way(monkeypatch):
    monkeypatch.setattr(backend, "product_rates", lambda: {"blas": 1.0, "onednn": 2.0})
    monkeypatch.setattr(backend, "_onednn_linear", lambda x, w: (x @ w.T).bfloat16().float())
    x, weight = torch.randn(2, 300, 70, generator=torch.Generator().manual_seed(0))
    with backend.fastest_products() as products:
        ours = F.linear(x, weight)
    assert ours.equal(F.linear(x, weight)) and "differ" in products.fallback_reason


def test_a_tiled_head_that_differs_is_never_used(tiny, monkeypatch):
    truth, head = open_bundle(tiny).subject(slice="heldout").decode(), Probe.head

    def wrong_in_tiles(probe, features, vocabulary=slice(None)):
        return head(probe, features, vocabulary) * (1 if vocabulary == slice(None) else 2)

    monkeypatch.setattr(Probe, "head", wrong_in_tiles)
    subject = open_bundle(tiny).subject(slice="heldout")
    assert subject.decode().ce_bits == pytest.approx(truth.ce_bits, abs=1e-6)


def test_shared_exponentials_are_exact_and_survive_writes_in_place():
    given = torch.randn(KEPT + 2, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    truth = [torch.linalg.matrix_exp(one) for one in given]
    with SharedExponentials() as shared:
        matrices = given[0].clone()
        torch.linalg.matrix_exp(matrices).zero_()
        assert matrices.matrix_exp().equal(truth[0]) and len(shared.known) == 1
        assert torch.matrix_exp(matrices.copy_(given[1])).equal(truth[1])
        assert all(
            torch.matrix_exp(one).equal(exact) for one, exact in zip(given, truth, strict=True)
        )
    assert len(shared.known) == KEPT
