"""
Wedge memory: a leaky associative store that is a single bivector per block.

    write   M_t = g M_{t-1} + (1 - g) k_t ^ v_t
    read    r_t = q_t . M_{t-1}

The read comes before the write, so a position never retrieves itself.
"""

import torch
import torch.nn as nn
from so33 import N_GEN
from wedge import contract, wedge2


class WedgeMemory(nn.Module):
    def __init__(self, config):
        super().__init__()
        # sigmoid of these: half-lives from about 1 to about 15 tokens
        self.decay = nn.Parameter(torch.linspace(0.0, 3.0, config.n_blocks))
        self.gain = nn.Parameter(torch.ones(config.n_blocks, 1))

    def forward(self, q, k, v):
        """All (B, T, nb, 6). The recurrence unrolled into one (T, T) kernel per block."""
        T = q.size(1)
        t = torch.arange(T, device=q.device)
        age = t[:, None] - t[None, :] - 1
        g = torch.sigmoid(self.decay).view(-1, 1, 1)
        kernel = (1 - g) * torch.exp(g.log() * age.clamp(min=0)) * (age >= 0)
        M = torch.einsum("nts,bsnc->btnc", kernel, wedge2(k, v))
        return self.gain * contract(q, M)

    def init_state(self, batch_size):
        return self.gain.new_zeros(batch_size, self.gain.size(0), N_GEN)

    def step(self, M, q, k, v):
        """The same thing one token at a time. Returns (read, new M)."""
        g = torch.sigmoid(self.decay).view(-1, 1)
        return self.gain * contract(q, M), g * M + (1 - g) * wedge2(k, v)
