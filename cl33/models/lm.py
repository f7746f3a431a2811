"""The operator-only language model: a transformer emits a record, and a readout sees only that."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, LlamaConfig, LlamaModel

from cl33 import algebra
from cl33.algebra import COEFFICIENTS, DIM
from cl33.cuts import INNER_CUTS
from cl33.errors import Unsupported
from cl33.models.config import LMConfig
from cl33.models.memories import TapeMemory, WedgeMemory
from cl33.record import Edit, Record, shuffled_order

# Of each block, the tower sees two scalars, two vectors and two bivectors. With
# `attention = "record"` it sees a third bivector, the attention's average of Bs.
GRADE_FEATURES = 2 * (1 + DIM + COEFFICIENTS)
# The invariant inner product of two bivectors counts rotations as +1 and boosts as −1.
PLANE_SIGNS = tuple(algebra.SIGNATURE[i] * algebra.SIGNATURE[j] for i, j in algebra.PLANES)
# States change slowly, so weighting their dot product starts attention off on recent tokens.
INITIAL_NEARNESS = 4.0


def plane_scales(config: LMConfig) -> tuple[float, ...]:
    """Returns the bound on each of the 15 coefficients of Bs."""
    return tuple(config.rotation_scale if sign > 0 else config.boost_scale for sign in PLANE_SIGNS)


def backbone_config(config: LMConfig) -> LlamaConfig:
    """Llama's rotary positions let a model train on short rows and finish on long ones."""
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
    return blindfolded(LlamaModel(backbone_config(config)), config)


def blindfolded(backbone: LlamaModel, config: LMConfig) -> LlamaModel:
    """Makes the backbone see each id modulo `config.visible_ids`, if that is set."""
    if visible := config.visible_ids:
        backbone.embed_tokens.register_forward_pre_hook(lambda _, ids: ids[0] % visible)
    return backbone


@dataclass
class Memory:
    """The cache that generation carries from one token to the next."""

    emitter: DynamicCache = field(default_factory=DynamicCache)
    state: Tensor | None = None  # The scan's last state, (rows, blocks, 6).
    keys: Tensor | None = None  # The readout's keys and values, (rows, time, blocks, width).
    values: Tensor | None = None
    record: Record | None = None  # The whole record so far, kept only for the two memories.


class Emitter(nn.Module):
    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.scales = plane_scales(config)
        self.backbone = causal_backbone(config)
        self.streams = nn.Linear(config.width, 3 * config.blocks * COEFFICIENTS, bias=False)
        nn.init.normal_(self.streams.weight, std=0.2 / config.width**0.5)

    def forward(self, ids: Tensor, cache: DynamicCache | None = None) -> Record:
        """With a `cache`, the ids continue the text that it holds, and are added to it."""
        # The cache goes by position, as versions of transformers give it different names.
        hidden = self.backbone(ids, None, None, cache).last_hidden_state
        Bs, Bq, Bk = self.streams(hidden).tanh().unflatten(-1, (3, -1, COEFFICIENTS)).unbind(2)
        # The scales are applied here, so that a rotor is exactly exp(Ω(Bs)) of the record.
        return Record(Bs * Bs.new_tensor(self.scales), Bq, Bk)


def scan(rotors: Tensor, start: Tensor) -> Tensor:
    """Computes s_t = R_t s_{t−1} for rotors (rows, time, blocks, 6, 6): (rows, time, blocks, 6).

    `start` is (blocks, 6) or (rows, blocks, 6). Boosts can stretch a state without limit, so each
    state is brought back to unit Euclidean length.
    """
    rows = len(rotors)
    state = start.expand(rows, -1, -1).reshape(-1, DIM, 1)
    states = []
    for rotor in rotors.transpose(0, 1).flatten(1, 2).unbind():
        state = torch.bmm(rotor, state)
        state = state / torch.linalg.vector_norm(state, dim=1, keepdim=True)
        states.append(state)
    return torch.stack(states)[..., 0].unflatten(1, (rows, -1)).transpose(0, 1)


def _causal_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each is (rows, time, blocks, width). There is a query for every key, or for the last only."""
    q, k, v = (part.transpose(1, 2).contiguous() for part in (queries, keys, values))
    causal = q.shape[2] == k.shape[2]  # The last position may see every key, and needs no mask.
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=1.0).transpose(1, 2)


class Readout(nn.Module):
    """Turns a record into features: a scan, then one attention head a block, then a tower."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.scales, self.attention = plane_scales(config), config.attention
        self.centred = config.centred
        self.start = nn.Parameter(F.normalize(torch.randn(config.blocks, DIM), dim=-1))
        self.sharpness = nn.Parameter(torch.ones(config.blocks, 1))
        block_features = GRADE_FEATURES
        if config.attention == "record":
            self.near = nn.Parameter(torch.full((config.blocks, 1), INITIAL_NEARNESS))
            block_features += COEFFICIENTS
        pairs, steps = config.wedge_memory == "pairs", config.tape_reads == "steps"
        self.wedge = WedgeMemory(config.blocks, pairs) if config.wedge_memory else None
        self.tape = (
            TapeMemory(config.blocks, config.tape_depth, steps) if config.tape_depth else None
        )
        block_features += DIM * (bool(self.wedge) + bool(self.tape))
        self.tower = nn.Sequential(
            nn.Linear(config.blocks * block_features, config.tower_width),
            nn.GELU(),
            nn.Linear(config.tower_width, config.features),
        )
        self.norm = nn.RMSNorm(config.features, eps=1e-6)

    def forward(self, record: Record, cut: str | None = None) -> Tensor:
        return self._centre(self._uncentred(record, cut))

    def _centre(self, features: Tensor) -> Tensor:
        """Subtracts an empty record's features, which are the same at every position."""
        if not self.centred:
            return features
        empty = features.new_zeros(1, 1, len(self.start), COEFFICIENTS)
        return features - self._uncentred(Record(empty, empty, empty))

    def _uncentred(self, record: Record, cut: str | None = None) -> Tensor:
        memories = {"wedge_off": self.wedge, "tape_off": self.tape}
        if cut in memories and memories[cut] is None:
            raise Unsupported(f"this model has no {str(cut).removesuffix('_off')} memory")
        if cut not in (None, *INNER_CUTS, *memories):
            raise Unsupported(f"the readout has no cut named {cut}")
        scanned = record.Bs
        if cut == "scan_pinned":
            scanned = torch.zeros_like(scanned)  # exp(0) is exactly the identity.
        elif cut == "scan_shuffled":
            scanned = scanned[:, shuffled_order(scanned.shape[1])]
        states = self.states(scanned, self.start)
        attended = self.attend(record, states)
        if cut == "eta_off":
            attended = torch.zeros_like(attended)
        recalled = self.recall(record, scanned, states)
        reads = [read * (name != cut) for name, read in recalled.items()]
        return self.features(
            record, states, torch.cat([attended, *reads], -1) if reads else attended
        )

    def recall(self, record: Record, scanned: Tensor, states: Tensor) -> dict[str, Tensor]:
        """Returns what each memory reads, by the name of the cut that zeroes it."""
        if not (self.wedge or self.tape):
            return {}
        flat = torch.cat([self._unscaled(record.Bs), record.Bq, record.Bk], -1).flatten(2)
        reads = {"wedge_off": self.wedge(flat)} if self.wedge else {}
        if self.tape:
            reads["tape_off"] = self.tape(flat, algebra.exp(scanned), states)
        return reads

    def step(self, record: Record, memory: Memory) -> Tensor:
        """Continues from `memory`, updates it, and returns the last position's features."""
        if self.wedge or self.tape:  # These have no step of their own, so the readout runs again.
            pairs = zip(memory.record or [stream[:, :0] for stream in record], record, strict=True)
            memory.record = Record(*(torch.cat(pair, 1) for pair in pairs))
            return self(memory.record)[:, -1]
        states = self.states(record.Bs, self.start if memory.state is None else memory.state)
        queries, keys, values = self.attention_inputs(record, states)
        if memory.keys is not None and memory.values is not None:
            keys, values = torch.cat([memory.keys, keys], 1), torch.cat([memory.values, values], 1)
        memory.state, memory.keys, memory.values = states[:, -1], keys, values
        last = Record(*(stream[:, -1:] for stream in record))
        attended = _causal_attention(queries[:, -1:], keys, values)
        return self._centre(self.features(last, states[:, -1:], attended))[:, 0]

    def states(self, Bs: Tensor, start: Tensor) -> Tensor:
        return scan(algebra.exp(Bs), start)

    def attend(self, record: Record, states: Tensor) -> Tensor:
        return _causal_attention(*self.attention_inputs(record, states))

    def attention_inputs(self, record: Record, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, keys and values, each (rows, time, blocks, width).

        "states" scores by (Ω_q s)ᵀ η (Ω_k s), and averages the states. Trained models make little
        use of it. "record" scores by the invariant product of Bq and Bk plus the dot product of
        the states, and averages Bs too, so that it can fetch an earlier token's operator.
        """
        if self.attention == "states":
            queries = algebra.apply(algebra.generator(record.Bq), states) * self.sharpness
            keys = algebra.apply(algebra.generator(record.Bk), states) * algebra.eta(states)
            return queries, keys, states
        signed = record.Bq * record.Bq.new_tensor(PLANE_SIGNS)
        return (
            torch.cat([signed * self.sharpness, states * self.near], dim=-1),
            torch.cat([record.Bk, states], dim=-1),
            torch.cat([states, self._unscaled(record.Bs)], dim=-1),
        )

    def features(self, record: Record, states: Tensor, attended: Tensor) -> Tensor:
        attended_state, fetched = attended[..., :DIM], attended[..., DIM:]
        grades = (
            algebra.inner(states, states),
            algebra.inner(states, attended_state),
            states,
            attended_state,
            algebra.wedge(states, attended_state),
            self._unscaled(record.Bs),
            fetched,  # The attention's average of Bs and the memories' reads, if there are any.
        )
        features: Tensor = self.norm(self.tower(torch.cat(grades, dim=-1).flatten(2)))
        return features

    def _unscaled(self, Bs: Tensor) -> Tensor:
        """Only the exponential needs small coefficients. Layers learn best on ones of order one."""
        return Bs / Bs.new_tensor(self.scales)


class OperatorLM(nn.Module):
    """Maps ids (rows, time) to a record, that to features (rows, time, features), and to logits."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.config = config
        self.vocab_size, self.context = config.vocab_size, config.context
        self.emitter = Emitter(config)
        self.readout = Readout(config)
        self.head_bias = None if config.centred else nn.Parameter(torch.zeros(config.vocab_size))
        if not config.tied:
            self.untied = nn.Parameter(0.02 * torch.randn(config.vocab_size, config.features))
        self._shared: tuple[Tensor, Record] | None = None

    @property
    def embedding(self) -> Tensor:
        return self.emitter.backbone.embed_tokens.weight

    @property
    def head_weight(self) -> Tensor:
        return self.embedding if self.config.tied else self.untied

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        record = self.emit(ids)
        return self.head(self.read(edit(record) if edit else record))

    def step(self, ids: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        """Returns the logits (rows, vocabulary) after `ids`, and the memory for the next call."""
        memory = memory or Memory()
        return self.head(self.readout.step(self.emitter(ids, memory.emitter), memory)), memory

    def emit(self, ids: Tensor) -> Record:
        if self._shared and self._shared[0] is ids:
            return self._shared[1].clone()
        record: Record = self.emitter(ids)
        return record

    @contextmanager
    def emitting_once(self, ids: Tensor) -> Iterator[None]:
        """Caches the record of this tensor, so that all cuts of a batch share one emitter run."""
        self._shared = ids, self.emitter(ids)
        try:
            yield
        finally:
            self._shared = None

    def read(self, record: Record, cut: str | None = None) -> Tensor:
        features: Tensor = self.readout(record, cut)
        return features

    def head(self, features: Tensor) -> Tensor:
        return F.linear(features, self.head_weight, self.head_bias)

    def rotors(self, record: Record) -> Tensor:
        return algebra.exp(record.Bs)
