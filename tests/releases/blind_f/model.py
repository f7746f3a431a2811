"""cl33-opLM v1: emit one operator per block, scan, read the state.

The transformer is only an *emitter*. Its hidden state never sees the LM head.
v1 is kept as the scan-only baseline; model_v2 imports the emitter block from here.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn as nn
import torch.nn.functional as F
from so33 import DIM, N_GEN, apply_rotor, clip_norm, rotor, unit


@dataclass
class OpEmitConfig:
    vocab_size: int = 50257
    d_model: int = 384
    n_layers: int = 6
    n_heads: int = 6
    d_ff: int = 1536
    max_seq_len: int = 512
    n_blocks: int = 16  # independent copies of R^{3,3}, NOT transformer layers
    coef_clip: float = 1.0
    dropout: float = 0.0


class CausalSelfAttention(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        assert cfg.d_model % cfg.n_heads == 0
        self.n_heads = cfg.n_heads
        self.dropout = cfg.dropout
        self.qkv = nn.Linear(cfg.d_model, 3 * cfg.d_model, bias=False)
        self.proj = nn.Linear(cfg.d_model, cfg.d_model, bias=False)

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = self.qkv(x).view(B, T, 3, self.n_heads, -1).permute(2, 0, 3, 1, 4)
        p = self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        return self.proj(y.transpose(1, 2).reshape(B, T, C))


class EmitterBlock(nn.Module):
    """Stock pre-LN block."""

    def __init__(self, cfg):
        super().__init__()
        self.ln1 = nn.LayerNorm(cfg.d_model)
        self.attn = CausalSelfAttention(cfg)
        self.ln2 = nn.LayerNorm(cfg.d_model)
        self.mlp = nn.Sequential(
            nn.Linear(cfg.d_model, cfg.d_ff),
            nn.GELU(),
            nn.Linear(cfg.d_ff, cfg.d_model),
            nn.Dropout(cfg.dropout),
        )

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.mlp(self.ln2(x))


def init_weights(module):
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.5 / math.sqrt(module.in_features))
        if module.bias is not None:
            nn.init.zeros_(module.bias)
    elif isinstance(module, nn.Embedding):
        nn.init.normal_(module.weight, std=1.0 / math.sqrt(module.embedding_dim))


class OpEmitLM(nn.Module):
    def __init__(self, cfg: OpEmitConfig):
        super().__init__()
        self.cfg = cfg
        self.tok_emb = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.pos_emb = nn.Embedding(cfg.max_seq_len, cfg.d_model)
        self.blocks = nn.ModuleList(EmitterBlock(cfg) for _ in range(cfg.n_layers))
        self.ln_f = nn.LayerNorm(cfg.d_model)
        self.op_head = nn.Linear(cfg.d_model, cfg.n_blocks * N_GEN)
        self.s0 = nn.Parameter(torch.randn(cfg.n_blocks, DIM))
        self.readout = nn.Linear(cfg.n_blocks * DIM, cfg.vocab_size)
        self.apply(init_weights)

    def emit(self, idx):
        B, T = idx.shape
        h = self.tok_emb(idx) + self.pos_emb(torch.arange(T, device=idx.device))
        for block in self.blocks:
            h = block(h)
        coefs = self.op_head(self.ln_f(h)).view(B, T, self.cfg.n_blocks, N_GEN)
        return clip_norm(coefs, self.cfg.coef_clip)

    def scan(self, coefs):
        s = unit(self.s0).expand(coefs.shape[0], -1, -1)
        states = []
        for R in rotor(coefs).unbind(1):
            s = unit(apply_rotor(R, s))
            states.append(s)
        return torch.stack(states, dim=1)

    def forward(self, idx, targets=None, zero_ops=False):
        coefs = self.emit(idx)
        if zero_ops:
            coefs = torch.zeros_like(coefs)
        logits = self.readout(self.scan(coefs).flatten(2))
        loss = None
        if targets is not None:
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        return logits, loss
