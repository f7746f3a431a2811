"""v2: tokens -> (Bs, Bq, Bk) -> scan, eta-attention, grade tower -> logits."""

from dataclasses import dataclass, fields

import torch
import torch.nn as nn
import torch.nn.functional as F

from model import Block
from so33 import ETA, act, generator, rotor
from t3v3_wedge_memory import WedgeMemory
from tape_memory import TapeMemory
from wedge import wedge_bv, wedge_vv

TOWER_DIM = 1 + 3 * 6 + 2 * 15 + 20  # grades 0 to 3, per block


@dataclass
class OpLMv2Config:
    vocab_size: int = 50257
    max_seq_len: int = 1024
    d_model: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_blocks: int = 32
    op_scale: float = 0.5
    op_max_norm: float = 1.5
    use_wedge_memory: bool = False
    use_tape_memory: bool = True

    @classmethod
    def from_dict(cls, d):
        return cls(**{f.name: d[f.name] for f in fields(cls) if f.name in d})


class OpLMv2(nn.Module):
    def __init__(self, cfg: OpLMv2Config):
        super().__init__()
        self.cfg = cfg
        d, n = cfg.d_model, cfg.n_blocks
        self.tok_emb = nn.Embedding(cfg.vocab_size, d)
        self.pos_emb = nn.Parameter(0.02 * torch.randn(cfg.max_seq_len, d))
        self.layers = nn.ModuleList(Block(d, cfg.n_head) for _ in range(cfg.n_layer))
        self.ln_f = nn.LayerNorm(d)
        self.head_s, self.head_q, self.head_k = (nn.Linear(d, n * 15) for _ in range(3))
        self.s0 = nn.Parameter(torch.randn(n, 6))
        self.wedge_mem = WedgeMemory(n) if cfg.use_wedge_memory else None
        self.tape = TapeMemory() if cfg.use_tape_memory else None
        self.ln_tower = nn.LayerNorm(n * TOWER_DIM)
        self.lm_head = nn.Linear(n * TOWER_DIM, cfg.vocab_size, bias=False)

    def _bound(self, raw):
        B = self.cfg.op_scale * raw.unflatten(-1, (-1, 15))
        return B / (B.norm(dim=-1, keepdim=True) / self.cfg.op_max_norm).clamp(min=1.0)

    def emit_operators(self, idx):
        x = self.tok_emb(idx) + self.pos_emb[: idx.size(1)]
        for layer in self.layers:
            x = layer(x)
        x = self.ln_f(x)
        return tuple(self._bound(head(x)) for head in (self.head_s, self.head_q, self.head_k))

    def scan(self, R):
        s, states = self.s0.expand(R.size(0), -1, -1), []
        for R_t in R.unbind(1):
            s = F.normalize(act(R_t, s), dim=-1)  # boosts would blow up
            states.append(s)
        return torch.stack(states, 1)

    def eta_attention(self, q, k, v):
        scores = torch.einsum("btni,buni->bntu", q * ETA.to(q), k) / 6**0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        w = torch.softmax(scores.masked_fill(future, float("-inf")), dim=-1)
        return torch.einsum("bntu,buni->btni", w, v)

    def assemble(self, Bs, Bq, Bk):
        s = self.scan(rotor(Bs))
        q, k = act(rotor(Bq), s), act(rotor(Bk), s)
        o = self.eta_attention(q, k, s)
        if self.wedge_mem is not None:
            o = o + self.wedge_mem(q, k, s)
        if self.tape is not None and self.tape.records is not None:
            o = o + self.tape(q)
        scalar = (s * ETA.to(s) * o).sum(-1, keepdim=True)
        tower = [scalar, s, o, act(generator(Bs), s), Bs, wedge_vv(s, o), wedge_bv(Bs, s)]
        return self.ln_tower(torch.cat(tower, -1).flatten(2))

    def forward(self, idx, targets=None, ops_off=False):
        Bs, Bq, Bk = self.emit_operators(idx)
        if ops_off:
            Bs = torch.zeros_like(Bs)
        logits = self.lm_head(self.assemble(Bs, Bq, Bk))
        loss = None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        return logits, loss
