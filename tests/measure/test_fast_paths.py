"""Each shortcut gives the plain answer, or gives way."""

import pytest
import torch
import torch.nn.functional as F

from cl33.api import open_bundle
from cl33.measure import backend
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
