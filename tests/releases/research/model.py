"""Transformer blocks, and the v1 model (superseded by model_v2)."""

from dataclasses import dataclass

import torch
import torch.nn as nn

from so33 import rotor


class CausalSelfAttention(nn.Module):
    def __init__(self, d, n_head):
        super().__init__()
        self.n_head = n_head
        self.c_attn = nn.Linear(d, 3 * d)
        self.c_proj = nn.Linear(d, d)

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = self.c_attn(x).view(B, T, 3, self.n_head, -1).permute(2, 0, 3, 1, 4)
        future = torch.ones(T, T, dtype=torch.bool, device=x.device).triu(1)
        att = (q @ k.transpose(-2, -1) * k.size(-1) ** -0.5).masked_fill(future, float("-inf"))
        return self.c_proj((att.softmax(-1) @ v).transpose(1, 2).reshape(B, T, C))


class Block(nn.Module):
    def __init__(self, d, n_head):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(d), nn.LayerNorm(d)
        self.attn = CausalSelfAttention(d, n_head)
        self.mlp = nn.Sequential(nn.Linear(d, 4 * d), nn.GELU(), nn.Linear(4 * d, d))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


@dataclass
class OpLMConfig:
    vocab_size: int = 256
    d_model: int = 64
    n_head: int = 4
    n_blocks: int = 8


class OpLM(nn.Module):
    def __init__(self, cfg: OpLMConfig):
        super().__init__()
        self.tok_emb = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.block = Block(cfg.d_model, cfg.n_head)
        self.op_head = nn.Linear(cfg.d_model, cfg.n_blocks * 15)
        self.lm_head = nn.Linear(cfg.n_blocks * 36, cfg.vocab_size)

    def forward(self, idx):
        B = self.op_head(self.block(self.tok_emb(idx))).unflatten(-1, (-1, 15))
        return self.lm_head(rotor(B).flatten(2))
