"""Operator-only LM, v2. Operators are laid out (batch, algebra, time, 15)."""

from argparse import Namespace
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

import so33
from model import make_trunk
from t3v3_wedge_memory import WedgeMemory


class BivectorHead(nn.Module):
    def __init__(self, hp):
        super().__init__()
        self.proj = nn.Linear(hp.width, hp.n_algebras * 15)
        self.log_gain = nn.Parameter(torch.zeros(hp.n_algebras, 1, 1))
        boost = (so33.ROWS < 3) & (so33.COLS >= 3)
        self.register_buffer("cap", torch.where(boost, hp.boost_cap, hp.rot_cap), persistent=False)

    def forward(self, hidden):
        raw = self.proj(hidden).unflatten(-1, (-1, 15)).transpose(1, 2)
        return self.cap * torch.tanh(raw * self.log_gain.exp())


class GeometricReadout(nn.Module):
    def __init__(self, hp):
        super().__init__()
        self.register_buffer("generators", so33.generator_table())
        self.register_buffer("eta", torch.tensor(so33.SIGNATURE))
        self.origin = nn.Parameter(torch.randn(hp.n_algebras, 1, 6, 1))
        self.memory = WedgeMemory(hp.n_algebras) if hp.wedge_memory else None
        self.tower = nn.Sequential(
            nn.Linear(hp.n_algebras * 43, hp.tower_width), nn.GELU(), nn.LayerNorm(hp.tower_width)
        )

    def rotor(self, coeffs):
        return so33.expm_taylor(torch.tensordot(coeffs, self.generators, dims=1))

    def forward(self, ops):
        path = so33.prefix_products(self.rotor(ops["state"]))
        state = F.normalize(path @ self.origin, dim=-2)
        query = (self.rotor(ops["query"]) @ state).squeeze(-1) * self.eta
        key = (self.rotor(ops["key"]) @ state).squeeze(-1)
        state = state.squeeze(-1)
        context = F.scaled_dot_product_attention(query, key, state, is_causal=True)
        if self.memory is not None:
            context = context + self.memory(query, key, state)
        scalar = (state * self.eta * context).sum(-1, keepdim=True)
        grades = [scalar, state, context, so33.wedge(state, context), ops["state"]]
        return self.tower(torch.cat(grades, -1).transpose(1, 2).flatten(2))


class RotorLanguageModel(nn.Module):
    def __init__(self, hp: Namespace):
        super().__init__()
        self.hp = hp
        self.lesions = set()
        self.trunk = make_trunk(hp)
        self.heads = nn.ModuleDict({name: BivectorHead(hp) for name in ("key", "query", "state")})
        self.readout = GeometricReadout(hp)
        self.unembed = nn.Linear(hp.tower_width, hp.n_tokens, bias=False)

    @contextmanager
    def lesion(self, *streams):
        """Zero the named operator streams inside the block."""
        before, self.lesions = self.lesions, set(streams)
        try:
            yield self
        finally:
            self.lesions = before

    def forward(self, tokens, keep_ops=False):
        hidden = self.trunk(tokens)
        ops = {name: head(hidden) for name, head in self.heads.items()}
        for name in self.lesions:
            ops[name] = torch.zeros_like(ops[name])
        out = {"logits": self.unembed(self.readout(ops))}
        if keep_ops:
            out["ops"] = ops
        return out


def restore(path):
    blob = torch.load(path, map_location="cpu", weights_only=True)
    net = RotorLanguageModel(Namespace(**blob["config"]))
    net.load_state_dict({k.removeprefix("module."): v for k, v in blob["weights"].items()})
    return net.eval()
