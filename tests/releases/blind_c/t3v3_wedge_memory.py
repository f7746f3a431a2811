"""Associative memory: one decaying bivector per block.

    M_t = decay * M_{t-1} + gate_t * (key_t ^ value_t)
    read_t = query_t contracted into M_{t-1}

The read comes before the write, so a position never recalls itself.
"""

import so33
import torch
from torch import nn
from wedge import contract, wedge


class WedgeMemory(nn.Module):
    def __init__(self, n_blocks, decay=0.9, learn_decay=True, delta_rule=False, eta_read=True):
        super().__init__()
        self.delta_rule = delta_rule
        self.eta_read = eta_read
        logit = torch.logit(torch.full((n_blocks,), float(decay)))
        self.decay_logit = nn.Parameter(logit, requires_grad=learn_decay)
        self.write_gate = nn.Linear(12, 1)
        self.gain = nn.Parameter(torch.full((n_blocks, 1), 0.5))

    def _lower(self, v):
        return v * so33.ETA.to(v) if self.eta_read else v

    def _parallel(self, writes):
        t = torch.arange(writes.shape[1], device=writes.device)
        age = t[:, None] - t[None, :] - 1
        weight = torch.sigmoid(self.decay_logit)[:, None, None] ** age.clamp(min=0) * (age >= 0)
        return torch.einsum("ntu,bunc->btnc", weight, writes)

    def _recurrent(self, key, value, gate):
        decay = torch.sigmoid(self.decay_logit)[:, None]
        M = key.new_zeros(key.shape[0], key.shape[2], 15)
        seen = []
        for t in range(key.shape[1]):
            seen.append(M)
            v = value[:, t]
            if self.delta_rule:
                v = v - contract(key[:, t], M)
            M = decay * M + gate[:, t] * wedge(key[:, t], v)
        return torch.stack(seen, 1)

    def forward(self, query, key, value, recurrent=False):
        """All three are (B, T, blocks, 6); so is the result."""
        key = so33.unit(key)
        gate = torch.sigmoid(self.write_gate(torch.cat([key, value], -1)))
        if recurrent or self.delta_rule:
            M = self._recurrent(key, value, gate)
        else:
            M = self._parallel(gate * wedge(key, value))
        return self.gain * contract(self._lower(so33.unit(query)), M)
