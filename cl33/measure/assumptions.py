"""Checks what every figure assumes: that a row's logits depend on its own ids and nothing else."""

from collections.abc import Callable

import torch
from torch import Tensor

from cl33.errors import UnmetAssumption
from cl33.measure.logits import Logits

Pass = Callable[[Tensor], Logits]

# The largest logit difference between two runs on the same input. It is usually 0.
REPEATABLE = 1e-4
# The largest logit difference between two runs that may use different kernels.
SAME_RESULT = 5e-4
# A single row uses other kernels than a batch, and a chaotic scan amplifies their rounding.
# So those two are compared by their mean loss, in nats per token.
SAME_LOSS = 1e-3
# Before a pass, its first batch is checked on this many positions.
CHECKED_POSITIONS = 128


def require_assumptions(run: Pass, text: Tensor, other: Tensor, what: str) -> None:
    """`other` differs from `text`, (rows, time), at every position. `what` names the model."""
    first = run(text)
    run(other)
    # State that is kept between calls shows after another text, or after the same one.
    if (gap := max(_largest(first.gaps(run(text))) for _ in range(2))) > REPEATABLE:
        raise UnmetAssumption(
            f"{what} is not repeatable: the same ids gave logits {gap:.2g} apart. Dropout may be"
            " on, or state kept between calls. No figure of it can be judged"
        )
    if len(text) > 1 and (cause := _batch_effect(run, first, text, other)):
        raise UnmetAssumption(
            f"{what} lets a row's result depend on its batch: {cause}. No figure of it can be"
            " judged, except with one row in a batch (--batch-rows 1)"
        )


def _batch_effect(run: Pass, first: Logits, text: Tensor, other: Tensor) -> str:
    """Describes how a row's logits depend on the rest of its batch, or returns an empty string."""
    # Rows are kept or replaced by one bit of their index. Any two rows differ in some bit, so each
    # row is once kept while each other row is replaced.
    index = torch.arange(len(text), device=text.device)
    for bit in range((len(text) - 1).bit_length()):
        for value in (0, 1):
            kept = ((index >> bit) & 1 == value)[:, None].expand_as(text)
            gap = _largest(first.gaps(run(torch.where(kept, text, other)), kept))
            if gap > SAME_RESULT:
                return f"replacing other rows moved its logits by {gap:.2g}"
    # Any targets will do, and a row's own next tokens are the ones that are scored.
    targets, length = text.roll(-1, 1), text.shape[1]
    for row in (0, len(text) - 1):
        features = first.features[row * length : (row + 1) * length]
        together = Logits(features, first.weight, first.bias).losses(targets[row])
        gap = _largest((run(text[row : row + 1]).losses(targets[row]) - together).abs().mean())
        if gap > SAME_LOSS:
            return f"alone, its loss differs by {gap:.2g} nats a token"
    return ""


def _largest(gaps: Tensor) -> float:
    """Ignores NaNs, which the measurement itself will report."""
    return float(gaps.nan_to_num(0.0).max())
