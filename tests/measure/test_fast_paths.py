"""Each shortcut gives the plain answer, or gives way."""

import torch
import torch.nn.functional as F

from cl33.measure import backend


def test_a_back_end_that_rounds_coarsely_gives_way(monkeypatch):
    monkeypatch.setattr(backend, "product_rates", lambda: {"blas": 1.0, "onednn": 2.0})
    monkeypatch.setattr(backend, "_onednn_linear", lambda x, w: (x @ w.T).bfloat16().float())
    x, weight = torch.randn(2, 300, 70, generator=torch.Generator().manual_seed(0))
    with backend.fastest_products() as products:
        ours = F.linear(x, weight)
    assert ours.equal(F.linear(x, weight)) and "differ" in products.fallback_reason
