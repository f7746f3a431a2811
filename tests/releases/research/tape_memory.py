"""Pinned operator records. The tape is empty unless a server pins one."""

import torch
import torch.nn as nn


class TapeMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.address = nn.Linear(6, 15, bias=False)
        self.value = nn.Linear(15, 6, bias=False)
        self.records = None

    def pin(self, Bs):  # (records, blocks, 15)
        self.records = Bs.detach()

    def forward(self, q):
        w = torch.einsum("btnp,rnp->btnr", self.address(q), self.records).softmax(-1)
        return self.value(torch.einsum("btnr,rnp->btnp", w, self.records))
