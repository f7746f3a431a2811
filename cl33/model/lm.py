"""The operator-only language model: a transformer emits a record, and a readout sees only that."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel

from cl33 import algebra
from cl33.algebra import COEFFICIENTS, DIM
from cl33.errors import Unsupported
from cl33.model.config import LMConfig
from cl33.record import INNER_CUTS, Edit, Record, shuffled_order

# What the tower sees of one block: two scalars, two vectors and two bivectors.
GRADE_FEATURES = 2 * (1 + DIM + COEFFICIENTS)


def backbone_config(config: LMConfig) -> LlamaConfig:
    """Rotary positions let a model train on short rows and finish on long ones."""
    settings = {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "use_cache": False,
    }
    return LlamaConfig.from_dict(settings)


def causal_backbone(config: LMConfig) -> LlamaModel:
    return LlamaModel(backbone_config(config))


class Emitter(nn.Module):
    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.backbone = causal_backbone(config)
        self.streams = nn.Linear(config.width, 3 * config.blocks * COEFFICIENTS, bias=False)
        nn.init.normal_(self.streams.weight, std=0.2 / config.width**0.5)

    def forward(self, ids: Tensor) -> Record:
        hidden = self.backbone(input_ids=ids).last_hidden_state
        # Bounded, because the exponential of a boost overflows quickly.
        streams = self.streams(hidden).tanh().unflatten(-1, (3, -1, COEFFICIENTS))
        return Record(*streams.unbind(2))


def scan(rotors: Tensor, start: Tensor) -> Tensor:
    """s_t = R_t s_{t−1}: (rows, time, blocks, 6, 6) and (blocks, 6) → (rows, time, blocks, 6).

    Boosts are not compact, so each state is brought back to unit Euclidean length.
    """
    rows = len(rotors)
    state = start.repeat(rows, 1)[..., None]
    states = []
    for rotor in rotors.transpose(0, 1).flatten(1, 2).unbind():
        state = torch.bmm(rotor, state)
        state = state / state.norm(dim=1, keepdim=True)
        states.append(state)
    return torch.stack(states)[..., 0].unflatten(1, (rows, -1)).transpose(0, 1)


class Readout(nn.Module):
    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.start = nn.Parameter(F.normalize(torch.randn(config.blocks, DIM), dim=-1))
        self.sharpness = nn.Parameter(torch.ones(config.blocks, 1))
        self.tower = nn.Sequential(
            nn.Linear(config.blocks * GRADE_FEATURES, config.tower_width),
            nn.GELU(),
            nn.Linear(config.tower_width, config.features),
        )
        self.norm = nn.RMSNorm(config.features, eps=1e-6)

    def forward(self, record: Record, cut: str | None = None) -> Tensor:
        if cut not in (None, *INNER_CUTS):
            raise Unsupported(f"the readout has no cut named {cut}")
        scanned = record.Bs
        if cut == "scan_pinned":
            scanned = torch.zeros_like(scanned)  # exp(0) is exactly the identity
        elif cut == "scan_shuffled":
            scanned = scanned[:, shuffled_order(scanned.shape[1])]
        states = scan(algebra.exp(scanned), self.start)
        attended = torch.zeros_like(states) if cut == "eta_off" else self.attend(record, states)
        grades = (
            algebra.inner(states, states),
            algebra.inner(states, attended),
            states,
            attended,
            algebra.wedge(states, attended),
            record.Bs,
        )
        features: Tensor = self.norm(self.tower(torch.cat(grades, dim=-1).flatten(2)))
        return features

    def attend(self, record: Record, states: Tensor) -> Tensor:
        """Causal attention over the states, a head a block, scored by (Ω_q s)ᵀ η (Ω_k s)."""
        queries = algebra.apply(algebra.generator(record.Bq), states) * self.sharpness
        keys = algebra.apply(algebra.generator(record.Bk), states) * algebra.eta(states)
        q, k, v = (part.transpose(1, 2).contiguous() for part in (queries, keys, states))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0).transpose(1, 2)


class OperatorLM(nn.Module):
    """ids (rows, time) → record → features (rows, time, features) → logits."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.config = config
        self.vocab_size, self.context = config.vocab_size, config.context
        self.emitter = Emitter(config)
        self.readout = Readout(config)
        self.head_bias = nn.Parameter(torch.zeros(config.vocab_size))
        if not config.tied:
            self.untied = nn.Parameter(0.02 * torch.randn(config.vocab_size, config.features))

    @property
    def embedding(self) -> Tensor:
        return self.emitter.backbone.embed_tokens.weight

    @property
    def head_weight(self) -> Tensor:
        return self.embedding if self.config.tied else self.untied

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        record = self.emit(ids)
        return self.head(self.read(edit(record) if edit else record))

    def emit(self, ids: Tensor) -> Record:
        record: Record = self.emitter(ids)
        return record

    def read(self, record: Record, cut: str | None = None) -> Tensor:
        features: Tensor = self.readout(record, cut)
        return features

    def head(self, features: Tensor, vocabulary: slice = slice(None)) -> Tensor:
        return F.linear(features, self.head_weight[vocabulary], self.head_bias[vocabulary])

    def rotors(self, record: Record) -> Tensor:
        return algebra.exp(record.Bs)
