"""Tape memory: keep every operator, look one up, play it again.

The wedge memory compresses; the tape does not. Cell j holds the rotor R_j, filed
under the key operator of the step before it. A read replays the matching rotors
on the *current* state:

    a_tj = softmax_j(tau * cos(Bq_t, Bk_{j-1}))      1 <= j <= t, plus a null cell
    r_t  = sum_j a_tj (R_j - I) s_t

Addresses are operators, never token ids, so the tape opens no side channel.
Pinned records sit ahead of the tape, are visible from each position and carry a
learned authority bonus. With nothing pinned that path is inert.
"""

import math

import torch
import torch.nn as nn
from so33 import DIM, apply_rotor, rotor, rotor_inverse, unit
from wedge import lag


def rewind(R, s_last):
    """Run the scan backwards. R (B, T, nb, 6, 6), s_last (B, nb, 6) -> s_0 .. s_T.

    Boosts amplify round-off; use float64 past a few dozen steps.
    """
    states = [s_last]
    for R_inv in reversed(rotor_inverse(R).unbind(1)):
        states.append(unit(apply_rotor(R_inv, states[-1])))
    return torch.stack(states[::-1], dim=1)


class TapeMemory(nn.Module):
    def __init__(self, n_blocks, temp_init=4.0, gate_init=-1.0):
        super().__init__()
        self.n_blocks = n_blocks
        self.log_temp = nn.Parameter(torch.full((n_blocks,), math.log(temp_init)))
        self.null_score = nn.Parameter(torch.zeros(n_blocks))
        self.authority = nn.Parameter(torch.ones(n_blocks))
        self.gate = nn.Parameter(torch.full((n_blocks,), gate_init))
        self._pinned = None

    def pin(self, Bs, Bk):
        """Pin one record. Bs, Bk (1, P, nb, 15) come from model.emit()."""
        self._pinned = (lag(Bk).detach(), rotor(Bs).detach())

    def unpin(self):
        self._pinned = None

    def _scores(self, Bq, keys):
        q = unit(Bq) * self.log_temp.exp().unsqueeze(-1)
        return torch.einsum("btnc,bjnc->bntj", q, unit(keys))

    def address(self, Bq, Bk):
        """Read weights (B, nb, T, P + T). A row sums to less than 1: the rest is null."""
        B, T = Bq.shape[:2]
        hidden = torch.ones(T, T, dtype=torch.bool, device=Bq.device).triu(1)
        hidden[:, 0] = True  # cell 0 has no key
        parts = [self.null_score.view(1, -1, 1, 1).expand(B, -1, T, 1)]
        if self._pinned is not None:
            keys = self._pinned[0].expand(B, -1, -1, -1)
            parts.append(self._scores(Bq, keys) + self.authority.view(1, -1, 1, 1))
        parts.append(self._scores(Bq, lag(Bk)).masked_fill(hidden, float("-inf")))
        return torch.cat(parts, dim=-1).softmax(-1)[..., 1:]

    def forward(self, Bq, Bk, R, s):
        """-> gated read (B, T, nb, 6)."""
        if self._pinned is not None:
            R = torch.cat([self._pinned[1].expand(R.shape[0], -1, -1, -1, -1), R], dim=1)
        cells = (R - torch.eye(DIM, device=R.device)).flatten(-2)
        replay = torch.einsum("bntj,bjnc->btnc", self.address(Bq, Bk), cells)
        read = apply_rotor(replay.unflatten(-1, (DIM, DIM)), s)
        return torch.sigmoid(self.gate).unsqueeze(-1) * read

    @torch.no_grad()
    def provenance(self, Bq, Bk, top=3):
        """Which cells the last position leaned on: (weights, indices), each (B, top)."""
        w = self.address(Bq, Bk)[:, :, -1].mean(1)
        return w.topk(min(top, w.shape[-1]), dim=-1)
