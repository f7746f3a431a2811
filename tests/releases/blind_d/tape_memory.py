"""
Tape memory: an append-only log with one record per position.

A record is addressed by its Bk and holds the state operator of the position that FOLLOWED it,
so a read answers "what came next the last time things looked like this". A few pinned records
sit in front of the log and are visible from everywhere (which also gives t=0 something to read).
"""

import math

import so33
import torch
import torch.nn as nn
from torch.nn import functional as F


class TapeMemory(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.n_blocks * so33.N_GEN
        self.window = config.tape_window
        self.pinned_key = nn.Parameter(0.02 * torch.randn(config.n_pinned, width))
        self.pinned_val = nn.Parameter(torch.zeros(config.n_pinned, width))
        self.log_temp = nn.Parameter(torch.zeros(()))

    def forward(self, Bs, Bq, Bk):
        """(B, T, nb, 15) each -> (B, T, nb * 15)"""
        B, T = Bs.shape[:2]
        q = Bq.flatten(2)
        k = torch.cat((self.pinned_key.expand(B, -1, -1), Bk.flatten(2)[:, :-1]), dim=1)
        v = torch.cat((self.pinned_val.expand(B, -1, -1), Bs.flatten(2)[:, 1:]), dim=1)
        # record j is complete at time j + 1
        t = torch.arange(T, device=Bs.device)
        age = t[:, None] - t[None, 1:]
        visible = F.pad((age >= 0) & (age < self.window), (len(self.pinned_key), 0), value=True)
        att = (q @ k.mT) * (self.log_temp.exp() / math.sqrt(q.size(-1)))
        return F.softmax(att.masked_fill(~visible, float("-inf")), dim=-1) @ v


def rewind(s, Bs, n):
    """Undo the last n operators of Bs (B, T, nb, 15), starting at the final state s (B, nb, 6)."""
    for t in range(Bs.size(1) - 1, Bs.size(1) - 1 - n, -1):
        s = so33.unit(so33.act(so33.inverse(so33.rotor(Bs[:, t])), s))
    return s
