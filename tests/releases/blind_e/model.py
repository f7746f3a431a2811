"""The Euclidean part: a causal transformer with rotary phases. Nothing here knows about eta."""

import torch
from torch import nn


def gaussian(*shape, fan):
    """A parameter drawn from N(0, 1 / fan)."""
    return nn.Parameter(torch.randn(*shape) * fan**-0.5)


def retarded(S):
    """The softmax of S[..., t, u] over the past, u <= t."""
    future = torch.ones(S.shape[-2:], dtype=torch.bool, device=S.device).triu(1)
    return S.masked_fill(future, -torch.inf).softmax(-1)


def phase(z):
    """z_t -> exp(i omega t) z_t, with the two halves of the last index as Re and Im."""
    x, y = z.chunk(2, -1)
    omega = 1e4 ** -(torch.arange(x.shape[-1]).to(z) / x.shape[-1])
    theta = torch.einsum("t,e->te", torch.arange(z.shape[-2]).to(z), omega)
    c, s = theta.cos(), theta.sin()
    return torch.cat([c * x - s * y, s * x + c * y], -1)


class Sphere(nn.Module):
    """Projection onto the sphere of radius sqrt(d), then a diagonal gain."""

    def __init__(self, d):
        super().__init__()
        self.g = nn.Parameter(torch.ones(d))

    def forward(self, h):
        return self.g * h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)


class Layer(nn.Module):
    """One Euler step in depth: a two-body term, then a one-body term."""

    def __init__(self, d, heads):
        super().__init__()
        self.N1, self.N2 = Sphere(d), Sphere(d)
        self.W = gaussian(3, heads, d // heads, d, fan=d)
        self.P = gaussian(heads, d // heads, d, fan=4 * d)
        self.U = gaussian(2 * d, d, fan=d)
        self.V = gaussian(d, 2 * d, fan=8 * d)

    def forward(self, h):
        q, k, v = torch.einsum("rmed,btd->rbmte", self.W, self.N1(h))
        S = torch.einsum("bmte,bmue->bmtu", phase(q), phase(k)) * q.shape[-1] ** -0.5
        o = torch.einsum("bmtu,bmue->bmte", retarded(S), v)
        h = h + torch.einsum("bmte,med->btd", o, self.P)
        z = nn.functional.silu(torch.einsum("fd,btd->btf", self.U, self.N2(h)))
        return h + torch.einsum("df,btf->btd", self.V, z)
