"""The readout, which sees nothing but the record: a scan, one attention head a block, a tower.

It works in fp32, whatever the type of the weights, and so does the part of the cache that it keeps.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer

from .algebra import (
    COEFFICIENTS,
    DIM,
    PLANES,
    SIGNATURE,
    apply,
    eta,
    exp,
    generator,
    inner,
    wedge,
    widened,
)
from .memories import TapeMemory, WedgeMemory
from .record import Record, shuffled_order

# Of each block, the tower sees two scalars, two vectors and two bivectors. With
# `attention = "record"` it sees a third bivector, the attention's average of Bs.
GRADE_FEATURES = 2 * (1 + DIM + COEFFICIENTS)
# The invariant inner product of two bivectors counts rotations as +1 and boosts as −1.
PLANE_SIGNS = tuple(SIGNATURE[i] * SIGNATURE[j] for i, j in PLANES)
# States change slowly, so weighting their dot product starts attention off on recent tokens.
INITIAL_NEARNESS = 4.0


def plane_scales(config: Any) -> tuple[float, ...]:
    """Returns the bound on each of the 15 coefficients of Bs."""
    return tuple(config.rotation_scale if sign > 0 else config.boost_scale for sign in PLANE_SIGNS)


def scan(rotors: Tensor, start: Tensor, restarts: Tensor | None = None) -> Tensor:
    """Computes s_t = R_t s_{t−1} for rotors (rows, time, blocks, 6, 6): (rows, time, blocks, 6).

    `start` is (blocks, 6) or (rows, blocks, 6). It is taken up again wherever `restarts`, (rows,
    time), is true. Boosts can stretch a state without limit, so each is scaled to unit length.
    """
    rows, _, blocks = rotors.shape[:3]
    state = first = start.expand(rows, -1, -1).reshape(-1, DIM, 1)
    states = []
    for time, rotor in enumerate(rotors.transpose(0, 1).flatten(1, 2).unbind()):
        if restarts is not None:
            state = first.where(restarts[:, time].repeat_interleave(blocks)[:, None, None], state)
        state = torch.bmm(rotor, state)
        state = state / torch.linalg.vector_norm(state, dim=1, keepdim=True)
        states.append(state)
    return torch.stack(states)[..., 0].unflatten(1, (rows, -1)).transpose(0, 1)


def _attention(queries: Tensor, keys: Tensor, values: Tensor, samples: Tensor | None) -> Tensor:
    """Each is (rows, time, blocks, width). The queries are those of the last positions."""
    q, k, v = (part.transpose(1, 2).contiguous() for part in (queries, keys, values))
    new, total, mask = q.shape[2], k.shape[2], None
    if samples is not None or new < total:
        mask = q.new_ones(new, total, dtype=torch.bool).tril(total - new)
        if samples is not None:
            mask = (samples[:, None, -new:, None] == samples[:, None, None]) & mask
    attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=1.0)
    return attended.transpose(1, 2)


class Readout(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.scales, self.attention = plane_scales(config), config.attention
        self.centred, self.cache_layer = config.centred, config.layers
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

    def forward(
        self,
        record: Record,
        cut: str | None = None,
        samples: Tensor | None = None,
        cache: DynamicCache | None = None,
    ) -> Tensor:
        """Returns features, (rows, time, features). With a `cache`, the record continues its text.

        `samples` numbers each position so far by its sample, with 0 for padding. `cut` is one of
        scan_pinned, scan_shuffled, eta_off, wedge_off and tape_off.
        """
        record = Record(*map(widened, record))
        features = self._uncentred(record, cut, samples, cache)
        if not self.centred:
            return features
        # An empty record's features are the same at every position.
        empty = record.Bs.new_zeros(1, 1, *record.Bs.shape[2:])
        return features - self._uncentred(Record(empty, empty, empty), None, None, None)

    def _uncentred(
        self, record: Record, cut: str | None, samples: Tensor | None, cache: DynamicCache | None
    ) -> Tensor:
        new, restarts = record.Bs.shape[1], None
        if samples is not None:  # Padding gets no operators, and so moves no state.
            record = Record(*(one * (samples[:, -new:, None, None] > 0) for one in record))
            if samples.max() > 1:
                restarts = F.pad(samples.diff() > 0, (1, 0)).expand(len(record.Bs), -1)
            if (self.wedge or self.tape) and (F.pad(samples, (1, 0)).diff() > 0).sum(1).max() > 1:
                raise ValueError(
                    "a model with a memory takes no position_ids that start again within a row,"
                    " and no attention_mask with padding between tokens"
                )
        scanned = record.Bs
        if cut == "scan_pinned":
            scanned = torch.zeros_like(scanned)  # exp(0) is exactly the identity.
        elif cut == "scan_shuffled":
            scanned = scanned[:, shuffled_order(new)]
        has_autocast = torch.amp.is_autocast_available(scanned.device.type)
        with torch.autocast(scanned.device.type if has_autocast else "cpu", enabled=False):
            if cache is None:
                states = self.states(scanned, self.start, restarts)
                whole, all_states = record, states
            else:
                whole, all_states = self._continued(record, cache)
                states, scanned = all_states[:, -new:], whole.Bs
        queries, keys, values = self.attention_inputs(whole, all_states)
        attended = _attention(
            queries if cache is None else queries[:, -new:], keys, values, samples
        )
        if cut == "eta_off":
            attended = torch.zeros_like(attended)
        recalled = self.recall(whole, scanned, all_states)
        reads = [read[:, -new:] * (name != cut) for name, read in recalled.items()]
        return self.features(
            record, states, torch.cat([attended, *reads], -1) if reads else attended
        )

    def _continued(self, record: Record, cache: DynamicCache) -> tuple[Record, Tensor]:
        """Returns the whole record and all states, which the cache holds as one more layer."""
        if len(cache.layers) == self.cache_layer:
            cache.layers.append(DynamicLayer())
        layer = cache.layers[self.cache_layer]
        start = layer.values[:, :, -1] if layer.get_seq_length() else self.start
        parts = torch.cat(record, -1), self.states(record.Bs, start)
        whole, states = layer.update(*(part.transpose(1, 2) for part in parts))
        return Record(*whole.transpose(1, 2).chunk(3, -1)), states.transpose(1, 2)

    def recall(self, record: Record, scanned: Tensor, states: Tensor) -> dict[str, Tensor]:
        """Returns what each memory reads, by the name of the cut that zeroes it."""
        if not (self.wedge or self.tape):
            return {}
        flat = torch.cat([self._unscaled(record.Bs), record.Bq, record.Bk], -1).flatten(2)
        reads = {"wedge_off": self.wedge(flat.to(self.start.dtype))} if self.wedge else {}
        if self.tape:
            reads["tape_off"] = self.tape(flat.to(self.start.dtype), exp(scanned), states)
        return reads

    def states(self, Bs: Tensor, start: Tensor, restarts: Tensor | None = None) -> Tensor:
        return scan(exp(Bs), widened(start), restarts)

    def attention_inputs(self, record: Record, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, keys and values, each (rows, time, blocks, width).

        "states" scores by (Ω_q s)ᵀ η (Ω_k s), and averages the states. Trained models make little
        use of it. "record" scores by the invariant product of Bq and Bk plus the dot product of
        the states, and averages Bs too, so that it can fetch an earlier token's operator.
        """
        if self.attention == "states":
            queries = apply(generator(record.Bq), states) * self.sharpness
            keys = apply(generator(record.Bk), states) * eta(states)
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
            inner(states, states),
            inner(states, attended_state),
            states,
            attended_state,
            wedge(states, attended_state),
            self._unscaled(record.Bs),
            fetched,  # The attention's average of Bs and the memories' reads, if there are any.
        )
        seen = torch.cat(grades, dim=-1).flatten(2).to(self.start.dtype)
        features: Tensor = self.norm(self.tower(seen))
        return features

    def _unscaled(self, Bs: Tensor) -> Tensor:
        """Only the exponential needs small coefficients. Layers learn best on ones of order one."""
        return Bs / Bs.new_tensor(self.scales)
