"""Cross-entropy and the likeliest tokens, from a head that is run one vocabulary tile at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Head = Callable[[Tensor, slice], Tensor]

# A tile is (positions, tokens). On a CPU it should stay in cache; a GPU wants few, large kernels.
CPU_TILE = (1024, 1024)
GPU_TILE = (8192, 16384)
# Within this magnitude fp32 sums exponentials with no overflow, so no maximum need be taken off.
SAFE_LOGIT = 60.0
# How far a position's logits may lie from a shared position's for the expansion below to serve.
SHARED_RADIUS = 1e-3


class Scan(NamedTuple):
    """The results at each position. A loss is NaN wherever any logit is NaN or +∞."""

    losses: Tensor  # (n,) float64 nats
    target_logits: Tensor  # (n,)
    top_logits: Tensor  # (n, top), falling
    top_tokens: Tensor  # (n, top)


def columns(logits: Tensor, vocabulary: slice = slice(None)) -> Tensor:
    """Serves as the head of a model whose features are its logits already."""
    return logits[..., vocabulary]


def scan_vocabulary(
    head: Head, features: Tensor, targets: Tensor, vocab_size: int, top: int = 0
) -> Scan:
    """Scores features (n, width) against targets (n,), with one tile of logits in memory."""
    positions, tokens = CPU_TILE if features.device.type == "cpu" else GPU_TILE
    tiles = [slice(low, min(low + tokens, vocab_size)) for low in range(0, vocab_size, tokens)]
    parts = [
        _scan_tiles(head, some_features, some_targets, tiles, top)
        for some_features, some_targets in zip(
            features.split(positions), targets.split(positions), strict=True
        )
    ]
    return Scan(*map(torch.cat, zip(*parts, strict=True)))


def _scan_tiles(
    head: Head, features: Tensor, targets: Tensor, tiles: list[slice], top: int
) -> Scan:
    count = len(targets)
    log_sums = []
    target_logits = features.new_full((count,), torch.nan)
    top_logits = features.new_full((count, top), -torch.inf)
    top_tokens = targets.new_full((count, top), -1)
    for tile in tiles:
        logits = head(features, tile)
        log_sums.append(_log_sum_exp(logits))
        column = (targets - tile.start).clamp(0, logits.shape[1] - 1)
        picked = logits.gather(1, column[:, None])[:, 0]
        target_logits = torch.where(column + tile.start == targets, picked, target_logits)
        if top:
            # Most tiles hold nothing for most positions, and a maximum is cheaper than a sort.
            rows = (logits.amax(1) > top_logits[:, -1]).nonzero()[:, 0]
            found = logits[rows].topk(min(top, logits.shape[1]))
            merged = torch.cat([top_logits[rows], found.values], 1)
            order = merged.argsort(dim=1, descending=True, stable=True)[:, :top]
            merged_tokens = torch.cat([top_tokens[rows], found.indices + tile.start], 1)
            top_logits[rows] = merged.gather(1, order)
            top_tokens[rows] = merged_tokens.gather(1, order)
    losses = torch.stack(log_sums).logsumexp(0) - target_logits.double()
    return Scan(losses, target_logits, top_logits, top_tokens)


def _log_sum_exp(logits: Tensor) -> Tensor:
    low, high = logits.aminmax()
    if low > -SAFE_LOGIT and high < SAFE_LOGIT:
        return logits.exp().sum(1).double().log()
    peak = logits.amax(1, keepdim=True)
    # The logits are clamped, because exponentials that underflow are slow on a CPU and add nothing.
    sums = (logits - peak).clamp_(min=-SAFE_LOGIT).exp_().sum(1).double().log() + peak[:, 0]
    # A tile may hold nothing but padding logits of −∞. A NaN or +∞ has made its sum NaN already.
    return torch.where(peak[:, 0].isneginf(), -torch.inf, sums)


def affine_losses(head: Head, weight: Tensor, features: Tensor, targets: Tensor) -> Tensor:
    """Returns `scan_vocabulary`'s losses for a head that is `weight` and a bias, with less work.

    With Bs at zero, most positions may have the same features up to rounding. Where they lie δ from
    the last position's and no logit can move by more than r = |δ| max|w|, the first-order expansion
    of log-sum-exp is wrong by at most r²/2. Positions with r > SHARED_RADIUS get the whole head.
    """
    offsets = features - features[-1]
    distances = offsets.norm(dim=1)
    if not distances.median() < SHARED_RADIUS * features[-1].norm():
        return scan_vocabulary(head, features, targets, len(weight)).losses
    logits = head(features[-1:], slice(None))[0].double()
    slope = logits.softmax(0).to(weight.dtype) @ weight
    losses = logits.logsumexp(0) - logits[targets] + (offsets * (slope - weight[targets])).sum(1)
    shared = distances * weight.norm(dim=1).max() <= SHARED_RADIUS
    rest = ~(shared & losses.isfinite())
    if rest.any():
        losses[rest] = scan_vocabulary(head, features[rest], targets[rest], len(weight)).losses
    return losses
