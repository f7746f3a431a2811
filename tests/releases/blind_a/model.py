"""The causal trunk, and the ordinary LM that serves as its matched baseline."""

import torch
import torch.nn.functional as F
from torch import nn


def rotary(x):
    half = x.size(-1) // 2
    freq = 10000.0 ** (-torch.arange(half, device=x.device) / half)
    angle = torch.arange(x.size(-2), device=x.device)[:, None] * freq
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)


class TrunkLayer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.mix_norm, self.ffn_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.wqkv = nn.Linear(width, 3 * width, bias=False)
        self.wo = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        qkv = self.wqkv(self.mix_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(rotary(q), rotary(k), v, is_causal=True)
        x = x + self.wo(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(self.ffn_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * value)


def make_trunk(hp):
    layers = [TrunkLayer(hp.width, hp.heads) for _ in range(hp.depth)]
    return nn.Sequential(nn.Embedding(hp.n_tokens, hp.width), *layers, nn.RMSNorm(hp.width))


class BaselineLM(nn.Module):
    def __init__(self, hp):
        super().__init__()
        self.trunk = make_trunk(hp)
        self.unembed = nn.Linear(hp.width, hp.n_tokens, bias=False)

    def forward(self, tokens):
        return {"logits": self.unembed(self.trunk(tokens))}
