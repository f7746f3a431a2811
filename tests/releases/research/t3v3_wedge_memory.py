"""Associative memory: a running mean of key ^ value bivectors."""

import torch
import torch.nn as nn

from so33 import act, generator
from wedge import wedge_vv


class WedgeMemory(nn.Module):
    def __init__(self, n_blocks):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(n_blocks, 1))

    def forward(self, q, k, v):
        count = torch.arange(1, q.size(1) + 1, device=q.device).view(-1, 1, 1)
        return self.gate * act(generator(wedge_vv(k, v).cumsum(1) / count), q)
