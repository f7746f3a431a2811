"""Episodic memory over the operator tape.

Entry u has the operators of step u-1 as its address and those of step u as its content: a read asks
what came next the last time things looked like this. Slot 0 is a learned blank, so that a read may
find nothing. Pinned records sit beside the blank and never age.
"""

import math

import so33
import torch
import torch.nn.functional as F
from torch import nn


class TapeMemory(nn.Module):
    def __init__(self, d_op, d_key=32, d_out=32, window=0, n_pinned=0, recency=0.02):
        super().__init__()
        self.window = window
        self.recency = recency
        self.address = nn.Linear(2 * d_op, d_key, bias=False)
        self.content = nn.Linear(d_op, d_out, bias=False)
        self.slot_key = nn.Parameter(0.1 * torch.randn(1 + n_pinned, d_key))
        self.slot_val = nn.Parameter(0.1 * torch.randn(1 + n_pinned, d_out))
        self.log_sharp = nn.Parameter(torch.tensor(math.log(4.0)))
        self.gate = nn.Linear(d_key, 1)

    def forward(self, Bs, Bq, Bk, topk=0, return_weights=False):
        B, T = Bs.shape[:2]
        Bs, Bq, Bk = Bs.flatten(2), Bq.flatten(2), Bk.flatten(2)
        q = so33.unit(self.address(torch.cat([Bs, Bq], -1)))
        k = so33.unit(self.address(torch.cat([Bs, Bk], -1)))
        k = F.pad(k, (0, 0, 1, 0))[:, :T]

        t = torch.arange(T, device=Bs.device)
        age = t[:, None] - t[None, :]
        hidden = (age < 0) | (t[None, :] == 0)
        if self.window:
            hidden = hidden | (age >= self.window)
        sharp = self.log_sharp.exp()
        score = sharp * q @ k.transpose(1, 2) - self.recency * age
        score = score.masked_fill(hidden, -math.inf)
        score = torch.cat([sharp * q @ self.slot_key.T, score], -1)
        if topk and topk < score.shape[-1]:
            floor = score.topk(topk, -1).values[..., -1:]
            score = score.masked_fill(score < floor, -math.inf)

        w = score.softmax(-1)
        values = torch.cat([self.slot_val.expand(B, -1, -1), self.content(Bs)], 1)
        out = torch.sigmoid(self.gate(q)) * (w @ values)
        return (out, w) if return_weights else out


def rewind(state, rotors, steps):
    """Undo the last `steps` rotors of (B, T, blocks, 6, 6), up to the scan's rescaling."""
    for back in range(1, steps + 1):
        state = so33.act(so33.rotor_inverse(rotors[:, -back]), state)
    return state
