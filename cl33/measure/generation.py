"""Continues a text with any model, one token at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from cl33.errors import AuditError
from cl33.measure.logits import Logits
from cl33.measure.pinning import read_pinned
from cl33.measure.protocol import OperatorModel, model_logits

CutPass = Callable[[Tensor], Logits]  # A whole pass over ids, (1, time), under some cut.


def greedy(logits: Tensor) -> int:
    return int(logits.argmax())


class Sampler:
    """Draws a token from logits (vocabulary,). A temperature of 0 takes the likeliest."""

    def __init__(self, temperature: float = 1.0, top_k: int | None = None, seed: int = 0) -> None:
        if not 0 <= temperature < math.inf:
            raise AuditError(f"the temperature is {temperature}; give a finite number from 0 up")
        self.temperature, self.top_k = temperature, top_k
        self.random = torch.Generator().manual_seed(seed)  # On the CPU, whatever the device.

    def __call__(self, logits: Tensor) -> int:
        if self.temperature == 0:
            return greedy(logits)
        best, tokens = logits.cpu().double().topk(min(self.top_k or len(logits), len(logits)))
        chances = ((best - best[0]) / self.temperature).softmax(0)
        return int(tokens[torch.multinomial(chances, 1, generator=self.random)])


def pinned_pass(model: OperatorModel, persona: list[int]) -> CutPass:
    """Returns a pass that gives the last position's logits, with this persona pinned."""
    return lambda ids: Logits(model.head(read_pinned(model, [persona], ids)[:, -1]))


@torch.no_grad()
def next_logits(
    model: OperatorModel, tokens: list[int], device: torch.device, cut: CutPass | None = None
) -> Iterator[Tensor]:
    """Yields the logits that follow `tokens`. The caller appends one token before asking again.

    A model with a `step` method, such as ours, caches its state, so a token costs one position.
    Other models, cut models and texts longer than the context cost a whole pass for each token.
    """
    if not cut and (step := getattr(model, "step", None)):
        memory, unseen = None, tokens
        while len(tokens) <= model.context:
            logits, memory = step(torch.tensor([unseen], device=device), memory)
            yield logits[0]
            unseen = tokens[-1:]
    while True:
        ids = torch.tensor([tokens[-model.context :]], device=device)
        whole = cut(ids) if cut else model_logits(model, ids)
        yield whole.head(whole.features[-1])


def generate(
    model: OperatorModel,
    prompt: Sequence[int],
    device: torch.device,
    choose: Callable[[Tensor], int] = greedy,
    cut: CutPass | None = None,
) -> Iterator[int]:
    """Yields tokens after a prompt of at least one token, for as long as the caller asks."""
    tokens = list(prompt)
    for logits in next_logits(model, tokens, device, cut):
        if not logits.max().isfinite():  # A model may rule out some tokens with −∞.
            raise AuditError("the model's logits are not finite")
        tokens.append(choose(logits))
        yield tokens[-1]
