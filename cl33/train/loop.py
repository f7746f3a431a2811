"""The training loop that the language model and the probe share."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cl33.bundle.files import replacing
from cl33.errors import AuditError
from cl33.progress import progress
from cl33.train.optimiser import optimisers, rate_factor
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
