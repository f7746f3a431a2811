"""Running mean of key ^ value bivectors, read by contraction with the query."""

import torch
from torch import nn


class WedgeMemory(nn.Module):
    def __init__(self, n_algebras):
        super().__init__()
        # Stays shut until the memory stage of the curriculum.
        self.gate = nn.Parameter(torch.zeros(n_algebras, 1, 1), requires_grad=False)

    def forward(self, query, key, value):
        outer = key.unsqueeze(-1) * value.unsqueeze(-2)
        count = torch.arange(1, key.size(2) + 1, device=key.device).view(-1, 1, 1)
        store = (outer - outer.mT).cumsum(2) / count
        return self.gate * (query.unsqueeze(-1) * store).sum(-2)
