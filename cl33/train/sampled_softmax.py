"""A cross-entropy that scores a few thousand tokens a step in place of the whole vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor


class SampledSoftmax:
    """Samples each token as a negative independently, and weights it by 1 / its probability.

    The softmax's denominator is then unbiased, and exact once every probability is 1. Only
    training uses this. Every reported metric uses the full softmax.
    """

    def __init__(self, counts: Tensor, negatives: int) -> None:
        weights = (counts.double() + 1) ** 0.75
        chance = weights * negatives / weights.sum()
        for _ in range(20):  # Clips at 1, and renormalises so that the sum stays `negatives`.
            chance = (chance * negatives / chance.sum()).clamp(max=1)
        self.chance = chance.float()

    def __call__(
        self, features: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, seed: int
    ) -> Tensor:
        """Returns the mean loss in nats, for features (n, width) and targets (n,)."""
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        draw = torch.rand(len(self.chance), generator=torch.Generator().manual_seed(seed))
        sampled = (draw < self.chance).nonzero()[:, 0]
        log_chance = self.chance[sampled, None].log().to(bias)
        sampled = sampled.to(targets.device)
        tokens = torch.cat([sampled, targets])
        sizes = [len(sampled), len(targets)]
        negative_rows, target_rows = F.embedding(tokens, weight).split(sizes)
        negative_bias, target_bias = F.embedding(tokens, bias[:, None]).split(sizes)
        target_logit = (features * target_rows).sum(-1, keepdim=True) + target_bias
        # One product gives each negative's logit minus the target's. Column 0 is the target.
        left = torch.cat([features, torch.ones_like(target_logit), target_logit], dim=1)
        right = [negative_rows, negative_bias - log_chance, -torch.ones_like(negative_bias)]
        logits = left @ F.pad(torch.cat(right, dim=1), (0, 0, 1, 0)).T
        with torch.no_grad():  # A target is not its own negative.
            column = torch.searchsorted(sampled, targets).clamp(max=len(sampled) - 1)
            hit = (sampled[column] == targets).nonzero()[:, 0]
            logits[hit, column[hit] + 1] = -torch.inf
        return F.cross_entropy(logits, torch.zeros_like(targets))
