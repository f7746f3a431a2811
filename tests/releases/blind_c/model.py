"""v1 model. v2 still takes its transformer pieces from here."""

from dataclasses import dataclass

import so33
import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class OpLMConfig:
    vocab_size: int = 50257
    d_model: int = 512
    n_layers: int = 6
    n_heads: int = 8
    n_blocks: int = 16
    seq_len: int = 512


class RMSNorm(nn.Module):
    def __init__(self, d, eps=1e-5):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(d))
        self.eps = eps

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


def rope(x, base):
    T, half = x.shape[-2], x.shape[-1] // 2
    freq = base ** (-torch.arange(half, device=x.device, dtype=x.dtype) / half)
    ang = torch.arange(T, device=x.device, dtype=x.dtype)[:, None] * freq
    a, b = x[..., :half], x[..., half:]
    cos, sin = ang.cos(), ang.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Block(nn.Module):
    def __init__(self, d, n_heads, ff_mult=4, dropout=0.0, rope_base=None):
        super().__init__()
        self.n_heads = n_heads
        self.rope_base = rope_base
        self.ln1, self.ln2 = RMSNorm(d), RMSNorm(d)
        self.qkv = nn.Linear(d, 3 * d, bias=False)
        self.proj = nn.Linear(d, d, bias=False)
        self.ff = nn.Sequential(nn.Linear(d, ff_mult * d), nn.GELU(), nn.Linear(ff_mult * d, d))
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        B, T, D = x.shape
        q, k, v = self.qkv(self.ln1(x)).view(B, T, 3, self.n_heads, -1).permute(2, 0, 3, 1, 4)
        if self.rope_base:
            q, k = rope(q, self.rope_base), rope(k, self.rope_base)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.drop(self.proj(y.transpose(1, 2).reshape(B, T, D)))
        return x + self.drop(self.ff(self.ln2(x)))


class OpLM(nn.Module):
    """One operator stream and a linear readout of the state. Superseded."""

    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        self.tok = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.pos = nn.Embedding(cfg.seq_len, cfg.d_model)
        self.layers = nn.Sequential(*[Block(cfg.d_model, cfg.n_heads) for _ in range(cfg.n_layers)])
        self.to_op = nn.Linear(cfg.d_model, cfg.n_blocks * so33.N_GEN)
        self.s0 = nn.Parameter(torch.randn(cfg.n_blocks, 6))
        self.head = nn.Linear(cfg.n_blocks * 6, cfg.vocab_size)
        self.register_buffer("G", so33.make_generators(), persistent=False)

    def forward(self, idx):
        B, T = idx.shape
        h = self.layers(self.tok(idx) + self.pos.weight[:T])
        R = so33.rotor(0.1 * self.to_op(h).view(B, T, -1, so33.N_GEN), self.G)
        s, states = self.s0, []
        for t in range(T):
            s = so33.unit(so33.act(R[:, t], s))
            states.append(s)
        return self.head(torch.stack(states, 1).flatten(2))
