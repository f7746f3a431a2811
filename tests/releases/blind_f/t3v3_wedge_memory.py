"""Wedge memory, ported from T3 v3: a fixed-size associative store that is itself a bivector.

    write   M_t = lam * M_{t-1} + beta_t * (k_{t-1} ^ v_t)
    read    r_t = q_t _| M_t
                = sum_j lam^(t-j) beta_j (<q_t, k_{j-1}> v_j - <q_t, v_j> k_{j-1})

<.,.> is the eta product. The key lags the value by one step, so the thing stored
is "what came after k". 15 numbers per block: lossy, O(1), forgets by design.
See tape_memory.py for the exact one.
"""

import torch
import torch.nn as nn
from so33 import DIM, ETA, N_GEN, PAIRS, eta_dot
from wedge import lag

_I = [i for i, _ in PAIRS]
_J = [j for _, j in PAIRS]


def wedge_vectors(a, b):
    """(..., 6) ^ (..., 6) -> (..., 15)."""
    return a[..., _I] * b[..., _J] - a[..., _J] * b[..., _I]


def contract(q, M):
    """Left contraction of a vector onto a bivector: (..., 6), (..., 15) -> (..., 6)."""
    q = q * ETA.to(q)
    out = torch.zeros_like(q)
    out = out.index_add(-1, torch.tensor(_J, device=q.device), q[..., _I] * M)
    return out.index_add(-1, torch.tensor(_I, device=q.device), -q[..., _J] * M)


class WedgeMemory(nn.Module):
    def __init__(self, n_blocks, decay_init=0.9, gate_init=-1.0):
        super().__init__()
        self.n_blocks = n_blocks
        # a spread of half-lives across blocks
        decay = 1.0 - (1.0 - decay_init) * torch.logspace(0.3, -0.5, n_blocks)
        self.decay_logit = nn.Parameter(torch.logit(decay))
        self.write_w = nn.Parameter(torch.zeros(n_blocks, DIM))
        self.write_b = nn.Parameter(torch.zeros(n_blocks))
        self.gate = nn.Parameter(torch.full((n_blocks,), gate_init))

    @property
    def decay(self):
        return torch.sigmoid(self.decay_logit)

    def _write(self, k_prev, v):
        beta = torch.sigmoid(eta_dot(v, self.write_w) + self.write_b)
        return beta.unsqueeze(-1) * wedge_vectors(k_prev, v)

    def _read(self, q, M):
        scale = torch.sigmoid(self.gate) * (1.0 - self.decay).sqrt()
        return scale.unsqueeze(-1) * contract(q, M)

    def states(self, k, v):
        """Every M_t at once, (B, T, nb, 15). Same result as looping step()."""
        t = torch.arange(k.shape[1], device=k.device)
        age = t[:, None] - t[None, :]
        kernel = self.decay[:, None, None] ** age.clamp(min=0) * (age >= 0)
        return torch.einsum("ntj,bjnc->btnc", kernel, self._write(lag(k), v))

    def forward(self, q, k, v):
        """q, k, v (B, T, nb, 6) -> gated read (B, T, nb, 6)."""
        return self._read(q, self.states(k, v))

    # ---- recurrent form (serving) ----

    def init_state(self, batch, device=None):
        M = torch.zeros(batch, self.n_blocks, N_GEN, device=device)
        return M, torch.zeros(batch, self.n_blocks, DIM, device=device)

    def step(self, state, q, k, v):
        M, k_prev = state
        M = self.decay.unsqueeze(-1) * M + self._write(k_prev, v)
        return self._read(q, M), (M, k)

    @torch.no_grad()
    def half_life(self):
        return torch.log(torch.tensor(0.5)) / self.decay.log()
