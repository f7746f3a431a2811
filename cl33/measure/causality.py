"""The causality test: when a text is changed from some position on, nothing before it may move.

That position is a *split*. The changed text keeps its length, because a shorter one would get other
kernels and so other rounding.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cl33.errors import AuditError, UnmetAssumption
from cl33.measure.assumptions import REPEATABLE, require_assumptions
from cl33.measure.figure import Figure
from cl33.measure.logits import Logits
from cl33.measure.protocol import OperatorModel, model_logits, recorded_pass
from cl33.measure.structure import gap_figure, other_text
from cl33.record import Record

# Attention kernels work in chunks whose sizes are multiples of this.
CHUNK = 64
# The splits of the first chunk are tried on rows that are cut to this length, which is far cheaper.
OPENING_LENGTH = 128
# A slice that needs no more tokens than this gets every split of every row.
TOKEN_BUDGET = 32_768
MIN_DRAWN_SPLITS, DRAWN_BATCHES = 6, 3
# `require_causal` looks at one random row of this length.
SAMPLE_LENGTH = 16


class Trial(NamedTuple):
    """One batch, cut to a length, and the split of each of its rows in each pass."""

    rows: list[int]
    length: int
    passes: list[list[int]]


def plan_trials(rows: int, length: int, batch: int, seed: int, exhaustive: bool) -> list[Trial]:
    """Chooses the splits for a slice of `rows` × `length` ids, in batches as they are scored."""
    if length < 2:
        raise AuditError("rows of one position have no future to leak from")
    batches = [list(range(start, min(start + batch, rows))) for start in range(0, rows, batch)]
    every = list(range(1, length))
    if rows * len(every) * length <= TOKEN_BUDGET:
        return [Trial(some, length, [[split] * len(some) for split in every]) for some in batches]
    if exhaustive:
        shares = (every[place :: len(batches)] for place in range(len(batches)))
        return [_trial(*pair, length) for pair in zip(batches, shares, strict=True) if pair[1]]

    random = np.random.default_rng(seed)
    random.shuffle(batches)
    batches.sort(key=len, reverse=True)  # A last batch that is short comes last.
    opening = [split for split in every if split <= CHUNK]
    edges = [split for split in every if split > CHUNK - 2 and (split + 1) % CHUNK <= 2]
    trials = [_trial(batches[0], opening, min(length, OPENING_LENGTH))]
    trials += [_trial(batches[0], edges, length)] if edges else []

    spent = sum(len(trial.passes) * len(trial.rows) * trial.length for trial in trials)
    others = batches[1 : 1 + DRAWN_BATCHES] or batches
    count = max(MIN_DRAWN_SPLITS, (TOKEN_BUDGET - spent) // length)
    share = len(others[0]) * -(-count // (len(others) * len(others[0])))  # This fills each pass.
    untried = sorted(set(every) - set(opening) - set(edges)) or every
    drawn = np.resize(random.permutation(untried), (len(others), share)).tolist()
    return trials + [_trial(*pair, length) for pair in zip(others, drawn, strict=True)]


def _trial(rows: list[int], splits: list[int], length: int) -> Trial:
    """Deals the splits out to the rows. The last pass is filled up by starting again."""
    passes = -(-len(splits) // len(rows))
    return Trial(rows, length, np.resize(splits, (passes, len(rows))).tolist())


def coverage(trials: list[Trial], rows: int, length: int) -> str:
    pairs = {
        pair
        for trial in trials
        for splits in trial.passes
        for pair in zip(trial.rows, splits, strict=True)
    }
    tried_rows, tried = (len(set(column)) for column in zip(*pairs, strict=True))
    if len(pairs) == rows * (length - 1):
        return f"all {tried:,} splits of " + (f"all {rows:,} rows" if rows > 1 else "the one row")
    splits = f"all {tried:,}" if tried == length - 1 else f"{tried:,} of {length - 1:,}"
    return f"{splits} splits, spread over {tried_rows:,} row{'s' * (tried_rows > 1)}"


@torch.no_grad()
def future_leak(
    model: OperatorModel,
    ids: Tensor,
    device: torch.device,
    trials: list[Trial],
    done: Callable[[], object] = lambda: None,
) -> Figure:
    """Returns the largest change in an earlier logit or coefficient. It calls `done` each pass."""
    found = []
    for trial in trials:
        text = ids[trial.rows, : trial.length].to(device, torch.int64)
        other = other_text(ids, trial.rows, model.vocab_size)[:, : trial.length].to(device)
        before = recorded_pass(model, text)
        for splits in trial.passes:
            gaps = _gaps(model, before, text, other, splits)
            row = int(gaps.argmax())
            found.append((float(gaps[row]), trial, splits, row))
            done()
    gap, trial, splits, row = max(found, key=lambda one: (np.isnan(one[0]), one[0]))
    if gap > REPEATABLE:
        gap = _confirmed(model, ids, device, trial, splits[row], row)
    worst = f"the largest change is in row {trial.rows[row]}, before position {splits[row]}"
    return gap_figure(gap, coverage(trials, *ids.shape), worst)


def _gaps(
    model: OperatorModel,
    before: tuple[Logits, Record],
    text: Tensor,
    other: Tensor,
    splits: Iterable[int],
) -> Tensor:
    """Changes each row from its split on, and returns each row's largest earlier change."""
    positions = torch.arange(text.shape[1], device=text.device)
    earlier = positions < positions.new_tensor(list(splits))[:, None]
    logits, record = recorded_pass(model, torch.where(earlier, text, other))
    moved = (torch.cat(record, -1) - torch.cat(before[1], -1)).abs().flatten(2).amax(2)
    gaps = torch.maximum(logits.gaps(before[0], earlier).view_as(text), moved.where(earlier, 0))
    return gaps.amax(1)


def _confirmed(
    model: OperatorModel, ids: Tensor, device: torch.device, trial: Trial, split: int, row: int
) -> float:
    """Repeats the worst split with its row alone changed, so that nothing else takes the blame."""
    text = ids[trial.rows, : trial.length].to(device, torch.int64)
    other = other_text(ids, trial.rows, model.vocab_size)[:, : trial.length].to(device)
    require_assumptions(lambda some: model_logits(model, some), text, other, "the model")
    splits = [split if place == row else trial.length for place in range(len(text))]
    gap = float(_gaps(model, recorded_pass(model, text), text, other, splits)[row])
    if gap <= REPEATABLE:
        raise UnmetAssumption(
            "the model's earlier outputs move only when other rows of the batch change too, so its"
            " causality can be judged only with one row in a batch (--batch-rows 1)"
        )
    return gap


@torch.no_grad()
def require_causal(model: OperatorModel, device: torch.device, name: str) -> None:
    """A quick look, for any model that is about to get a perplexity. It needs no slice."""
    length = max(2, min(SAMPLE_LENGTH, model.context))
    random = torch.Generator().manual_seed(0)
    text = torch.randint(model.vocab_size, (1, length), generator=random).to(device)
    other = (text + model.vocab_size // 2) % model.vocab_size
    before = model.forward(text)
    # A mixture of experts regroups its tokens, which rounds large logits differently.
    limit = REPEATABLE * max(1.0, float(before.nan_to_num(0.0, 0.0, 0.0).abs().max()))
    for split in sorted({1, length // 2, length - 1}):
        after = model.forward(torch.cat([text[:, :split], other[:, split:]], 1))
        if (gap := float((after - before)[:, :split].abs().nan_to_num(0.0).max())) > limit:
            require_assumptions(lambda ids: model_logits(model, ids), text, other, name)
            raise AuditError(
                f"{name}: not a causal LM: later tokens move earlier logits by {gap:.2g}, as in a"
                " masked LM, so it has no next-token perplexity"
            )
