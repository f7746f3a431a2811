"""An associative memory held in one bivector per block.

    F_t = gamma F_{t-1} + k_t ^ v_t,        m_t = i_{q_t} F_t.

Under SO(3) x SO(3) a bivector splits as 15 = (3,1) + (3,3) + (1,3): planes inside T3, mixed
planes, planes inside V3. Each sector forgets at a rate of its own.
"""

import torch
from so33 import PLANES
from torch import nn
from wedge import interior, wedge

SECTOR = torch.tensor([(i >= 3) + (j >= 3) for i, j in PLANES])


class T3V3WedgeMemory(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.log_tau = nn.Parameter(torch.tensor([2.0, 4.0, 8.0]).log().repeat(n, 1))

    def green(self, T):
        """The retarded kernel G(t, u) = theta(t - u) exp(-(t - u) / tau) / sqrt(tau)."""
        tau = self.log_tau.exp()[:, SECTOR, None, None]
        t = torch.arange(T, device=tau.device)
        lag = t[:, None] - t[None, :]
        return (lag >= 0) * torch.exp(-lag.clamp(min=0) / tau) * tau.rsqrt()

    def field(self, k, v):
        """F at every time, as the response to the source k ^ v."""
        return torch.einsum("natu,buna->btna", self.green(k.shape[1]), wedge(k, 1, v, 1))

    def step(self, F, k, v):
        """One tick of the same recursion, for streaming."""
        tau = self.log_tau.exp()[:, SECTOR]
        return torch.exp(-1 / tau) * F + tau.rsqrt() * wedge(k, 1, v, 1)

    def forward(self, q, k, v):
        return interior(q, self.field(k, v))
