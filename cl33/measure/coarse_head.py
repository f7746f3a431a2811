"""Runs a head in bfloat16 to find each position's likeliest tokens, and then those in fp32.

With x̄ and w̄ any two vectors, a logit is (x − x̄)·(w − w̄) + [x̄·(w − w̄) + b] + x·w̄. Only the first
term is coarse, and taking the means off makes it small.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cl33.measure.tiles import AffineHead, Scan, log_sum_exp_

# So many tokens at each position, and its target, get their logits in fp32.
CANDIDATES = 64
# These sizes keep each step's work in cache.
TILE_TOKENS, WIDENED_POSITIONS, GATHERED_POSITIONS = 1024, 16, 2
# The mean weight is that of about so many tokens.
SAMPLED_TOKENS = 2048
# Candidates are sought among groups of so many tokens, by their maxima.
GROUP_TOKENS = 16
# The largest relative error of one rounding. That of fp32 is doubled, since kernels may truncate.
BF16_ROUNDING, FP32_ROUNDING = 2.0**-8, 2.0**-23


def coarse_scan(
    head: AffineHead, features: Tensor, targets: Tensor, top: int
) -> tuple[Scan, Tensor]:
    """Returns the scan of features (n, width), and marks the positions at which it can be used.

    There its loss is finite, and no token but the candidates can be among the `top` likeliest.
    """
    weight = head.weight
    bias = weight.new_zeros(len(weight)) if head.bias is None else head.bias
    sample = weight[:: -(-len(weight) // SAMPLED_TOKENS)]
    mean_feature, mean_weight = features.mean(0), sample.mean(0)
    rounded = (features - mean_feature).bfloat16()
    products = rounded.new_empty(len(features), len(weight))
    shifts, lengths = bias.clone(), torch.empty_like(bias)
    for low in range(0, len(weight), TILE_TOKENS):
        tile = slice(low, low + TILE_TOKENS)
        centred = weight[tile] - mean_weight
        shifts[tile] += centred @ mean_feature
        if top:
            lengths[tile] = centred.norm(dim=1)
        products[:, tile] = F.linear(rounded, centred.bfloat16())

    parts = [_sift(some.float().add_(shifts)) for some in products.split(WIDENED_POSITIONS)]
    candidates, cut_off, rest = map(torch.cat, zip(*parts, strict=True))
    exact = _exact_logits(features, weight, bias, torch.cat([targets[:, None], candidates], 1))
    target_logits, logits, offsets = exact[:, 0], exact[:, 1:], features @ mean_weight
    losses = torch.logaddexp(logits.double().logsumexp(1), rest + offsets) - target_logits
    best = logits.topk(top)
    usable = losses.isfinite()
    if top:
        error = _product_error(features, mean_feature, rounded, lengths.max(), mean_weight.norm())
        # A product is rounded to bfloat16 at its end, and is the cut-off less a shift at most.
        error += 2 * BF16_ROUNDING * (cut_off.abs() + shifts.nan_to_num(neginf=0).abs().max())
        usable &= best.values[:, -1] > cut_off + offsets + error
    return Scan(losses, target_logits, best.values, candidates.gather(1, best.indices)), usable


def _sift(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the candidates, a logit that no other token exceeds, and the others' log-sum-exp."""
    contenders = _contenders(logits)
    found = logits.gather(1, contenders).topk(CANDIDATES)
    candidates = contenders.gather(1, found.indices)
    return candidates, found.values[:, -1], log_sum_exp_(logits.scatter_(1, candidates, -torch.inf))


def _contenders(logits: Tensor) -> Tensor:
    """Returns a few tokens that hold each position's candidates, since a maximum beats a sort.

    The k likeliest tokens lie in the k groups with the highest maxima, or in no group.
    """
    size = min(GROUP_TOKENS, logits.shape[1] // CANDIDATES)
    groups = logits.shape[1] // size
    maxima = logits[:, : size * groups].unflatten(1, (size, groups)).amax(1)
    best = maxima.topk(CANDIDATES, sorted=False).indices
    members = best[:, None] + groups * torch.arange(size)[:, None]
    ungrouped = torch.arange(size * groups, logits.shape[1]).expand(len(logits), -1)
    return torch.cat([members.flatten(1), ungrouped], 1)


def _exact_logits(features: Tensor, weight: Tensor, bias: Tensor, tokens: Tensor) -> Tensor:
    """Returns the fp32 logits of some tokens at each position, (n, tokens)."""
    pairs = zip(features.split(GATHERED_POSITIONS), tokens.split(GATHERED_POSITIONS), strict=True)
    products = [F.embedding(ids, weight) @ some[:, :, None] for some, ids in pairs]
    return torch.cat(products)[..., 0] + bias[tokens]


def _product_error(
    features: Tensor, mean: Tensor, rounded: Tensor, longest: Tensor, mean_length: Tensor
) -> Tensor:
    """Bounds by Cauchy and Schwarz how far any coarse logit lies from its fp32 value, (n,).

    `longest` is the largest |w − w̄|, and `mean_length` is |w̄|.
    """
    of_features = (features - mean - rounded).norm(dim=1) * longest
    of_weights = BF16_ROUNDING * rounded.float().norm(dim=1) * longest
    # Four sums of `width` terms are made in fp32: the logit's three terms, and the logit itself.
    reach = (features.norm(dim=1) + mean.norm()) * (longest + mean_length)
    return of_features + of_weights + 4 * features.shape[1] * FP32_ROUNDING * reach
