"""Pinned records for serving. With nothing pinned, the tape is a no-op."""

import torch


class Tape(torch.nn.Module):
    def __init__(self, strength):
        super().__init__()
        self.strength = strength
        self.records = []

    def pin(self, states):
        self.records.append(states.detach())  # [blocks, 6]

    def forward(self, states):
        if not self.records:
            return states
        bank = torch.stack(self.records)
        match = torch.einsum("tbnd,rnd->tbnr", states, bank).softmax(-1)
        return states + self.strength * torch.einsum("tbnr,rnd->tbnd", match, bank)
