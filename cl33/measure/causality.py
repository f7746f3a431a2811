"""The causality test: when a text is changed from some position on, nothing before it may move.

That position is called a split. The changed text keeps its length, because a shorter one would run
on other kernels and so round differently.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from cl33.errors import AuditError, UnmetAssumption, first_line
from cl33.measure.assumptions import REPEATABLE, require_assumptions
from cl33.measure.figure import Figure
from cl33.measure.logits import Logits
from cl33.measure.protocol import OperatorModel, model_logits, recorded_pass
from cl33.measure.structure import gap_figure, other_text

# Attention kernels work in chunks whose sizes are multiples of this.
CHUNK = 64
# The splits of the first chunk are tried on rows that are cut to this length, which is far cheaper.
OPENING_LENGTH = 128
# The edges of chunks within this many positions are tried on rows of one length.
EDGE_SPAN = 256
# Every split of every row is tried if that takes at most this many tokens.
TOKEN_BUDGET = 32_768
MIN_DRAWN_SPLITS, DRAWN_BATCHES = 6, 3
# `require_causal` looks at one random row of this length.
SAMPLE_LENGTH = 16
# Splits are also put around this many of the slice's rarest tokens.
RARE_TOKENS = 2
# A larger change is a leak even if float64 does not show it, as the fp32 figures depend on it.
MAX_ROUNDING = 0.1
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


class Trial(NamedTuple):
    """One batch, truncated to `length`. `passes` gives each row's split in each forward pass."""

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
    # A row is cut a chunk or more after an edge. Every token still lies behind the edge before it.
    for end, some in groupby(edges, lambda edge: (edge // EDGE_SPAN + 1) * EDGE_SPAN + CHUNK):
        trials.append(_trial(batches[0], list(some), min(length, end)))

    spent = sum(len(trial.passes) * len(trial.rows) * trial.length for trial in trials)
    others = batches[1 : 1 + DRAWN_BATCHES] or batches
    count = max(MIN_DRAWN_SPLITS, (TOKEN_BUDGET - spent) // length)
    share = len(others[0]) * -(-count // (len(others) * len(others[0])))  # This fills each pass.
    untried = sorted(set(every) - set(opening) - set(edges)) or every
    drawn = np.resize(random.permutation(untried), (len(others), share)).tolist()
    return trials + [_trial(*pair, length) for pair in zip(others, drawn, strict=True)]


def token_trials(ids: Tensor, ends: Iterable[int | None], seed: int) -> list[Trial]:
    """Splits just before and after an end of text, the lowest and highest id, and rare tokens.

    Special tokens lie at either end of a vocabulary. Each token is tried where it comes earliest.
    """
    tokens, counts = np.unique(ids.numpy(), return_counts=True)
    order = np.random.default_rng(seed).permutation(len(tokens))
    rarest = tokens[order[counts[order].argsort(kind="stable")[:RARE_TOKENS]]]
    trials, length = [], ids.shape[1]
    wanted = {*ends, tokens[0], tokens[-1], *rarest}
    for token in filter(wanted.__contains__, tokens.tolist()):
        # Nothing comes before position 0, so a token there is the last resort.
        position, row = min(ids.T.eq(token).nonzero().tolist(), key=lambda place: not place[0])
        splits = [split for split in (position, position + 1) if 0 < split < length]
        trials.append(_trial([row], splits, min(length, position + OPENING_LENGTH)))
    return trials


def _trial(rows: list[int], splits: list[int], length: int) -> Trial:
    """Assigns the splits to the rows in turn, repeating some to fill the last pass."""
    passes = -(-len(splits) // len(rows))
    return Trial(rows, length, np.resize(splits, (passes, len(rows))).tolist())


def coverage(trials: list[Trial], length: int) -> str:
    tried = len({split for trial in trials for splits in trial.passes for split in splits})
    return "every split" if tried == length - 1 else f"{tried:,} splits"


@torch.no_grad()
def future_leak(
    model: OperatorModel,
    ids: Tensor,
    device: torch.device,
    trials: list[Trial],
    done: Callable[[], object] = lambda: None,
) -> Figure:
    """Returns the largest change before a split, in log-odds or in the record.

    It calls `done` after each pass.
    """

    def texts(trial: Trial) -> tuple[Tensor, Tensor]:
        other = other_text(ids, trial.rows, model.vocab_size)[:, : trial.length].to(device)
        return ids[trial.rows, : trial.length].to(device, torch.int64), other

    def rerun(trial: Trial, splits: list[int]) -> Tensor:
        before, after = _outputs(model, passes(trial._replace(passes=[splits])))
        return _gaps(before, after, splits)

    def passes(trial: Trial) -> Iterator[Tensor]:
        """Yields the trial's text, and then that text with each row changed from its split on."""
        text, other = texts(trial)
        yield text
        yield from (torch.where(_earlier(text, splits), text, other) for splits in trial.passes)

    found, outputs = [], _outputs(model, chain.from_iterable(map(passes, trials)))
    for trial in trials:
        before = next(outputs)
        for splits in trial.passes:
            found.append((_gaps(before, next(outputs), splits), trial, splits))
            done()

    def size(result: tuple[Tensor, Trial, list[int]]) -> float:
        return float(result[0].max().nan_to_num(torch.inf))

    # Each pass over the limit is rerun in float64, so that rounding cannot hide a smaller leak.
    settled = []
    for gaps, trial, splits in sorted(found, key=size, reverse=True):
        settled.append((_without_rounding(gaps, partial(rerun, trial, splits)), trial, splits))
        if size(settled[-1]) > REPEATABLE:
            break
    gaps, trial, splits = max(settled, key=size)
    row = int(gaps.argmax())
    if gaps[row] > REPEATABLE:
        # Before accusing the model, rule out state, dropout and the other rows of the batch.
        require_assumptions(partial(model_logits, model), *texts(trial), "the model")
        alone = [split if place == row else trial.length for place, split in enumerate(splits)]
        gaps = _without_rounding(rerun(trial, alone), partial(rerun, trial, alone))
        if gaps[row] <= REPEATABLE:
            raise UnmetAssumption(
                "the model's earlier outputs move only when other rows of the batch change too, so"
                " its causality can be judged only with one row in a batch (--batch-rows 1)"
            )
    worst = f"the largest change is in row {trial.rows[row]}, before position {splits[row]}"
    return gap_figure(float(gaps[row]), coverage(trials, ids.shape[1]), worst)


def _without_rounding(gaps: Tensor, measure: Callable[[], Tensor]) -> Tensor:
    """Calls `measure` again in float64, if the gaps that it gave in fp32 could be rounding.

    An FFT or a mixture of experts rounds each position differently when any token changes.
    """
    if not REPEATABLE < gaps.max() <= MAX_ROUNDING:
        return gaps
    try:
        # torch warns that some fused kernels do not take a float64 input with fp32 weights.
        with in_float64(), warnings.catch_warnings(action="ignore"):
            return measure()
    except torch.OutOfMemoryError:
        raise
    except (AuditError, RuntimeError) as error:
        raise AuditError(
            f"later tokens move earlier outputs by {gaps.max():.2g}, which may be rounding, and the"
            f" model does not run in float64 to settle it ({first_line(error)})"
        ) from error


def _outputs(model: OperatorModel, texts: Iterable[Tensor]) -> Iterator[tuple[Logits, Tensor]]:
    """Yields each text's logits, and its record as (rows, time, width).

    A model that is run by a script takes many texts at once, and shows no record.
    """
    if many := getattr(model, "forward_many", None):
        for whole in many(texts):
            yield Logits(whole.flatten(0, 1)), torch.zeros_like(whole[..., :1])
        return
    for text in texts:
        logits, record = recorded_pass(model, text)
        yield logits, torch.cat(record, -1).flatten(2)


def _earlier(text: Tensor, splits: list[int]) -> Tensor:
    positions = torch.arange(text.shape[1], device=text.device)
    return positions < positions.new_tensor(splits)[:, None]


def _gaps(before: tuple[Logits, Tensor], after: tuple[Logits, Tensor], splits: list[int]) -> Tensor:
    """Returns each row's largest change before its split."""
    moved = (after[1] - before[1]).abs().amax(2)
    earlier = _earlier(moved, splits)
    odds = after[0].gaps(before[0], earlier, odds=True).view_as(moved)
    return torch.maximum(odds, moved.where(earlier, 0)).amax(1)


@torch.no_grad()
def require_causal(model: OperatorModel, device: torch.device, name: str) -> None:
    """A quick check on random ids, for any model that is about to get a perplexity."""
    length = max(2, min(SAMPLE_LENGTH, model.context))
    random = torch.Generator().manual_seed(0)
    text = torch.randint(model.vocab_size, (1, length), generator=random).to(device)
    other = (text + model.vocab_size // 2) % model.vocab_size

    def gaps() -> Tensor:
        before, found = model_logits(model, text), []
        for split in {1, length // 2, length - 1}:
            earlier = torch.arange(length, device=device) < split
            after = model_logits(model, torch.where(earlier, text, other))
            found.append(after.gaps(before, earlier, odds=True).nan_to_num(0.0))
        return torch.cat(found)

    # Large logits round coarsely, and this check is only for gross leaks, so the limit scales.
    limit = REPEATABLE * max(1.0, float(model.forward(text).nan_to_num(0.0, 0.0, 0.0).abs().max()))
    if (found := gaps()).max() > limit and (gap := _without_rounding(found, gaps).max()) > limit:
        require_assumptions(partial(model_logits, model), text, other, name)
        raise AuditError(
            f"{name}: not a causal LM: later tokens move earlier logits by {gap:.2g}, as in a"
            " masked LM, so it has no next-token perplexity"
        )


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER.get(value.dtype, value.dtype))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class in_float64(TorchDispatchMode):
    """Casts each operation's inputs and outputs to float64.

    It is a dispatch mode because `model.double()` misses constants and calls of `.float()`.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Views and in-place writes must reach the real tensor, or a leak through it would be lost.
        if func.is_view or func._schema.is_mutable:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map(_widened, (args, kwargs or {}))
        return tree_map(_widened, func(*args, **kwargs))
