"""The training loop that the LM and the probe share: Muon for hidden matrices, else Adam."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cl33.bundle.files import replacing
from cl33.errors import AuditError
from cl33.progress import progress
from cl33.train.recipe import Optimiser

SAVE_EVERY_SECONDS = 60.0


def step_seed(seed: int, step: int) -> int:
    """A step's randomness depends on its number alone, so a resumed run takes the same path."""
    return int(np.random.SeedSequence([seed, step]).generate_state(1)[0])


def fit(
    model: nn.Module,
    loss_at: Callable[[int], Tensor],
    steps: int,
    vocab_size: int,
    settings: Optimiser,
    state_file: Path | None,
    after_step: Callable[[int], None] = lambda _: None,
) -> float:
    """Trains up to `steps`, resuming from `state_file`. Returns the total training seconds."""
    steppers = optimisers(model, vocab_size, settings)
    groups = [
        (stepper, index, group["lr"])
        for stepper in steppers
        for index, group in enumerate(stepper.param_groups)
    ]
    first, seconds = 0, 0.0
    if state_file and state_file.exists():
        try:
            state = torch.load(state_file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged archive fails in many ways.
            raise AuditError(f"{state_file}: damaged; delete it to train from the start") from error
        model.load_state_dict(state["model"])
        for stepper, saved in zip(steppers, state["optimisers"], strict=True):
            stepper.load_state_dict(saved)
        first, seconds = state["step"], state["seconds"]

    name = type(model).__name__
    last_save = time.monotonic()
    model.train()
    shown = progress(name, "step", range(first, steps), total=steps, initial=first)
    for step in shown:
        loss = loss_at(step)
        if not loss.isfinite():
            raise AuditError(f"{name}: the loss is {loss.item()} at step {step}; lower the rates")
        model.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for stepper, index, peak in groups:
            stepper.param_groups[index]["lr"] = peak * rate_factor(step, steps, settings)
        for stepper in steppers:
            stepper.step()
        shown.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        after_step(step + 1)

        unsaved = time.monotonic() - last_save
        if state_file and (unsaved >= SAVE_EVERY_SECONDS or step + 1 == steps):
            seconds += unsaved
            last_save += unsaved
            state = {
                "model": model.state_dict(),
                "optimisers": [stepper.state_dict() for stepper in steppers],
                "step": step + 1,
                "seconds": seconds,
            }
            with replacing(state_file) as scratch, scratch.open("wb") as file:
                torch.save(state, file)
    model.eval()
    return seconds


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
