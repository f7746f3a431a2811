"""Muon for hidden matrices, Adam for the rest, with one learning-rate schedule."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from cl33.train.recipe import Optimiser


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum, with the Newton-Schulz coefficients of Jordan et al. (2024).

    `torch.optim.Muon` iterates in bfloat16, which on a CPU without it costs more than the model.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 0.05)
                update = _orthogonalised(matrix.grad.lerp(momentum, 0.95))
                stretch = max(1.0, matrix.shape[0] / matrix.shape[1]) ** 0.5
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * stretch)


def _orthogonalised(x: Tensor) -> Tensor:
    if x.shape[0] > x.shape[1]:
        return _orthogonalised(x.T).T
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return x


def optimisers(
    model: nn.Module, vocab_size: int, settings: Optimiser
) -> list[torch.optim.Optimizer]:
    tables, matrices, vectors = [], [], []
    for name, parameter in model.named_parameters():
        if len(parameter) == vocab_size:
            tables.append(parameter)
        elif parameter.ndim == 2 and name.endswith("weight"):
            matrices.append(parameter)
        else:
            vectors.append(parameter)
    groups = [
        {"params": tables, "lr": settings.embedding_rate, "weight_decay": settings.weight_decay},
        {"params": vectors, "lr": settings.vector_rate, "weight_decay": 0.0},
    ]
    return [
        Muon(matrices, settings.matrix_rate, settings.weight_decay),
        torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True),
    ]


def rate_factor(step: int, steps: int, settings: Optimiser) -> float:
    """The rate rises over the first `warmup` of the run, and falls over the last `decay`."""
    rising = (step + 1) / max(1.0, settings.warmup * steps)
    falling = (steps - step) / max(1.0, settings.decay * steps)
    return min(1.0, rising, falling)
