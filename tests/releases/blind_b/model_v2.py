"""Cl(3,3) causal LM. Inputs and logits are batch-first; everything between is time-first."""

from collections import namedtuple

import torch
import torch.nn as nn

from so33 import act, lower_index, transport
from tape_memory import Tape

LMOutput = namedtuple("LMOutput", "loss logits")


class Cl33Settings:
    """Class attributes are the defaults; a saved config overrides those it names."""

    vocab = 50257
    max_positions = 1024
    emitter_dim = 768
    emitter_layers = 12
    emitter_heads = 12
    copies = 32
    readout_dim = 2048
    max_op_norm = 1.5
    dropout = 0.1
    tape_strength = 0.5

    @classmethod
    def from_dict(cls, saved):
        self = cls()
        self.__dict__.update({k: v for k, v in saved.items() if hasattr(cls, k)})
        return self


class Cl33Core(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings
        dim = settings.emitter_dim
        self.word = nn.Embedding(settings.vocab, dim)
        self.place = nn.Parameter(0.1 * torch.randn(settings.max_positions, 1, dim))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(dim, settings.emitter_heads, 2 * dim, settings.dropout)
            for _ in range(settings.emitter_layers)
        )
        self.to_qks = nn.Linear(dim, settings.copies * 3 * 15)
        self.vacuum = nn.Parameter(torch.randn(settings.copies, 6))
        self.sharpness = nn.Parameter(torch.ones(settings.copies, 1, 1))
        self.tape = Tape(settings.tape_strength)
        self.grade1 = nn.Linear(settings.copies * 12, settings.readout_dim)
        self.grade2 = nn.Linear(settings.copies * 15, settings.readout_dim, bias=False)
        self.final_norm = nn.LayerNorm(settings.readout_dim)

    def bivectors(self, input_ids):
        """[batch, time] -> [time, batch, copies, (q, k, s), 15], each of bounded norm."""
        length = input_ids.shape[1]
        x = self.word(input_ids.t()) + self.place[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=x.device)
        for layer in self.layers:
            x = layer(x, src_mask=mask)
        b = self.to_qks(x).unflatten(-1, (self.settings.copies, 3, 15))
        limit = self.settings.max_op_norm
        return b * (limit / b.norm(dim=-1, keepdim=True).clamp(min=limit))

    def forward(self, input_ids, transport_gain=1.0):
        b_q, b_k, b_s = self.bivectors(input_ids).unbind(-2)
        b_s = transport_gain * b_s
        s = self.tape(transport(b_s, self.vacuum))
        logit = torch.einsum("tbnd,ubnd->bntu", lower_index(act(b_q, s)), act(b_k, s))
        future = torch.ones_like(logit[0, 0], dtype=torch.bool).triu(1)
        weight = (self.sharpness * logit).masked_fill(future, -torch.inf).softmax(-1)
        seen = torch.einsum("bntu,ubnd->tbnd", weight, s)
        y = 0.3 * self.grade1(torch.cat((s, seen), -1).flatten(2)) + self.grade2(b_s.flatten(2))
        return self.final_norm(nn.functional.mish(y)).transpose(0, 1)


class Cl33ForCausalLM(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.core = Cl33Core(settings)
        self.vocab_proj = nn.Linear(settings.readout_dim, settings.vocab)

    @classmethod
    def from_checkpoint(cls, filename):
        saved = torch.load(filename, map_location="cpu", weights_only=True)
        lm = cls(Cl33Settings.from_dict(saved["config"]))
        state = saved["state_dict"]
        lm.load_state_dict({k.replace("_orig_mod.", ""): state[k] for k in state})
        return lm.eval().requires_grad_(False)

    def forward(self, input_ids, labels=None, **core_options):
        """`labels` are the next tokens, already shifted."""
        logits = self.vocab_proj(self.core(input_ids, **core_options))
        if labels is None:
            return LMOutput(None, logits)
        return LMOutput(nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits)
