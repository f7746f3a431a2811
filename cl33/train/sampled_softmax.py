"""A cross-entropy that scores a few thousand tokens a step in place of the whole vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor


class SampledSoftmax:
    """Each token is a negative with its own chance, and is weighed by the inverse of that chance.

    The softmax's denominator is then unbiased, and exact once every chance is 1. For training only:
    every figure that we report uses the whole vocabulary.
    """

    def __init__(self, counts: Tensor, negatives: int) -> None:
        weights = (counts.double() + 1) ** 0.75
        chance = weights * negatives / weights.sum()
        for _ in range(20):  # What the cap at 1 takes from common tokens goes to the others.
            chance = (chance * negatives / chance.sum()).clamp(max=1)
        self.chance = chance.float()

    def __call__(
        self, features: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, seed: int
    ) -> Tensor:
        """Returns the mean loss in nats, for features (n, width) and targets (n,)."""
        draw = torch.rand(len(self.chance), generator=torch.Generator().manual_seed(seed))
        sampled = (draw < self.chance).nonzero()[:, 0]
        log_chance = self.chance[sampled, None].log().to(bias)
        sampled = sampled.to(targets.device)
        tokens = torch.cat([sampled, targets])
        sizes = [len(sampled), len(targets)]
        negative_rows, target_rows = F.embedding(tokens, weight).split(sizes)
        negative_bias, target_bias = F.embedding(tokens, bias[:, None]).split(sizes)
        target_logit = (features * target_rows).sum(-1, keepdim=True) + target_bias
        # One product gives every negative's logit less the target's; column 0 is the target's 0.
        left = torch.cat([features, torch.ones_like(target_logit), target_logit], dim=1)
        right = [negative_rows, negative_bias - log_chance, -torch.ones_like(negative_bias)]
        logits = left @ F.pad(torch.cat(right, dim=1), (0, 0, 1, 0)).T
        with torch.no_grad():  # A target is not its own negative.
            column = torch.searchsorted(sampled, targets).clamp(max=len(sampled) - 1)
            hit = (sampled[column] == targets).nonzero()[:, 0]
            logits[hit, column[hit] + 1] = -torch.inf
        return F.cross_entropy(logits, torch.zeros_like(targets))
