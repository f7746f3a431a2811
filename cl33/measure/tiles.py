"""Computes cross-entropy and top-k over chunks of the vocabulary, to save memory.

Full logits for 4,096 positions and 50,257 tokens take 0.8 GB. A tile of them fits in cache.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Head = Callable[[Tensor, slice], Tensor]

# A tile is (positions, tokens). On a CPU it should stay in cache; a GPU wants few, large kernels.
CPU_TILE = (1024, 1024)
GPU_TILE = (8192, 16384)
# With this many input features the matmul dominates, and it runs faster on a larger tile.
WIDE_INPUTS, WIDE_TILE_TOKENS = 1024, 7168
# Below this magnitude a sum of exponentials neither overflows nor underflows in fp32.
SAFE_LOGIT = 60.0


class Scan(NamedTuple):
    """The results at each position. A loss is NaN wherever any logit is NaN or +∞."""

    losses: Tensor  # (n,) float64 nats
    target_logits: Tensor  # (n,)
    top_logits: Tensor  # (n, top), in descending order
    top_tokens: Tensor  # (n, top)


@dataclass(frozen=True)
class AffineHead:
    weight: Tensor  # (vocabulary, width)
    bias: Tensor | None

    def __call__(self, features: Tensor, vocabulary: slice = slice(None)) -> Tensor:
        bias = None if self.bias is None else self.bias[vocabulary]
        return F.linear(features, self.weight[vocabulary], bias)


def columns(logits: Tensor, vocabulary: slice = slice(None)) -> Tensor:
    """The identity head, for features that are already logits."""
    return logits[..., vocabulary]


def scan_vocabulary(
    head: Head, features: Tensor, targets: Tensor, vocab_size: int, top: int = 0
) -> Scan:
    """Scores features (n, width) against targets (n,), with one tile of logits in memory."""
    positions, tokens = CPU_TILE if features.device.type == "cpu" else GPU_TILE
    if isinstance(head, AffineHead) and features.shape[1] >= WIDE_INPUTS:
        tokens = max(tokens, WIDE_TILE_TOKENS)
    tokens *= max(1, positions // max(1, len(features)))  # Few positions get wider tiles.
    tiles = [slice(low, min(low + tokens, vocab_size)) for low in range(0, vocab_size, tokens)]
    blocks = zip(features.split(positions), targets.split(positions), strict=True)
    parts = [_scan_tiles(head, *block, tiles, top) for block in blocks]
    return Scan(*map(torch.cat, zip(*parts, strict=True)))


def _scan_tiles(
    head: Head,
    features: Tensor,
    targets: Tensor,
    tiles: list[slice],
    top: int,
    stable: bool = False,
) -> Scan:
    """Scores one block of positions. With `stable`, it subtracts each tile's maximum before exp.

    That costs three more sweeps over each tile, so it is turned on only if the first tile's logits,
    or the final log-sum-exp, are large enough to overflow.
    """
    top_logits = features.new_full((len(targets), top), -torch.inf)
    top_tokens = targets.new_full((len(targets), top), -1)
    column = (targets % tiles[0].stop)[:, None]
    sums, picked = [], []
    for tile in tiles:
        logits = head(features, tile)
        stable = stable or (tile.start == 0 and not _is_safe(logits))
        if tile is tiles[-1]:
            column = column.clamp(max=logits.shape[1] - 1)
        picked.append(logits.gather(1, column))
        if top:
            _merge_likeliest(top_logits, top_tokens, logits, tile.start)
        # The next step overwrites the tile, and `columns` returns a view of the caller's logits.
        logits = logits if isinstance(head, AffineHead) else logits.clone()
        sums.append(_log_sum_exp_(logits) if stable else _sum_exp_(logits))
    totals = torch.stack(sums).logsumexp(0) if stable else torch.stack(sums).double().sum(0).log()
    if not (stable or _is_safe(totals)):
        return _scan_tiles(head, features, targets, tiles, top, stable=True)
    known = (targets >= 0) & (targets < tiles[-1].stop)
    place = (targets // tiles[0].stop).where(known, 0)[:, None]
    target_logits = torch.cat(picked, 1).gather(1, place)[:, 0].where(known, torch.nan)
    return Scan(totals - target_logits.double(), target_logits, top_logits, top_tokens)


def _merge_likeliest(top_logits: Tensor, top_tokens: Tensor, logits: Tensor, start: int) -> None:
    """Updates the running top-k in place with one tile, whose first token is `start`."""
    # Most tiles change the top-k of few positions, and a maximum is cheaper than a sort.
    rows, top = (logits.amax(1) > top_logits[:, -1]).nonzero()[:, 0], top_logits.shape[1]
    if len(rows):
        found = logits[rows].topk(min(top, logits.shape[1]))
        merged = torch.cat([top_logits[rows], found.values], 1)
        order = merged.argsort(dim=1, descending=True, stable=True)[:, :top]
        merged_tokens = torch.cat([top_tokens[rows], found.indices + start], 1)
        top_logits[rows] = merged.gather(1, order)
        top_tokens[rows] = merged_tokens.gather(1, order)


def _is_safe(logits: Tensor) -> bool:
    return bool((logits.abs() < SAFE_LOGIT).all())


def _sum_exp_(logits: Tensor) -> Tensor:
    """Returns each row's sum of exp, in place. exp2 is faster than exp on some CPUs."""
    return logits.mul_(math.log2(math.e)).exp2_().sum(1)


def _log_sum_exp_(logits: Tensor) -> Tensor:
    """Returns the log-sum-exp of (n, tokens) as (n,) in float64. It overwrites `logits`."""
    peak = logits.amax(1, keepdim=True)
    # The logits are clamped, because exponentials that underflow are slow on a CPU and add nothing.
    sums = _sum_exp_(logits.sub_(peak).clamp_(min=-SAFE_LOGIT)).double().log() + peak[:, 0]
    # A tile may hold nothing but padding logits of −∞. A NaN or +∞ has made its sum NaN already.
    return torch.where(peak[:, 0].isneginf(), -torch.inf, sums)
