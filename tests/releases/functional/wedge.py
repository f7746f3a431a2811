"""Exterior products and the discounted bivector memory built from them."""

import torch
from torch import einsum

from so33 import metric, planes


def wedge(u, v):
    return einsum("...ij,aij->...a", einsum("...i,...j->...ij", u, v), planes(u))


def recall(gamma, q, k, v):
    """q_t contracted into sum_{u<=t} gamma^(t-u) k_u ^ v_u."""
    t = torch.arange(q.shape[1], device=q.device)
    lag = t[:, None] - t
    kernel = (1 - gamma)[:, None, None] * gamma[:, None, None] ** lag.clamp(min=0) * (lag >= 0)
    m = einsum("ntu,buna->btna", kernel, wedge(k, v))
    return einsum("btnij,btni->btnj", einsum("btna,aij->btnij", m, planes(q)), q * metric(q))
