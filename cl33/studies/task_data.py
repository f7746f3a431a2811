"""Seeded rows for the toy tasks: following a walk, recalling pairs, and looking back."""

from functools import cache
from itertools import permutations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cl33.studies.task_files import KEYS

# The cube's 24 rotations are the permutations of its four diagonals. The moves are a quarter turn
# about a face, and a third of a turn about a corner either way. They do not commute.
MOVES = ((1, 2, 3, 0), (1, 2, 0, 3), (2, 0, 1, 3))
PLACES = tuple(permutations(range(4)))
NAVIGATION_VOCABULARY = len(MOVES) * len(PLACES)

VALUES = FILLERS = KEYS
RECALL_VOCABULARY = KEYS + VALUES + FILLERS
UNSCORED = -100


@cache
def next_places() -> NDArray[np.int64]:
    """Returns the place that each move leads to from each place, (places, moves)."""
    return np.array([[PLACES.index(tuple(move[i] for i in at)) for move in MOVES] for at in PLACES])


def walks(rows: int, moves: int, seed: int) -> Tensor:
    """Returns (rows, moves + 1) ids, each 3 × the place before a move + that move.

    A model sees only the move. To predict the next id it must name the place that the moves so far
    have led to, and the next move is chance: a perfect model has a perplexity of 3, a lost one 72.
    """
    drawn = np.random.default_rng(seed).integers(len(MOVES), size=(rows, moves + 1))
    places = np.zeros_like(drawn)
    for step in range(moves):
        places[:, step + 1] = next_places()[places[:, step], drawn[:, step]]
    return torch.from_numpy(places * len(MOVES) + drawn)


def recall_rows(rows: int, pairs: int, gap: int, seed: int) -> tuple[Tensor, Tensor]:
    """Returns ids and targets: pairs of a key and a value, `gap` fillers, and the keys shuffled.

    The target of each of the last keys is its value. No other position is scored.
    """
    random = np.random.default_rng(seed)
    keys = random.random((rows, KEYS)).argsort(1)[:, :pairs]
    values = KEYS + random.integers(VALUES, size=(rows, pairs))
    fillers = KEYS + VALUES + random.integers(FILLERS, size=(rows, gap))
    order = random.random((rows, pairs)).argsort(1)
    asked, answers = (np.take_along_axis(part, order, 1) for part in (keys, values))
    ids = np.concatenate([np.stack([keys, values], 2).reshape(rows, -1), fillers, asked], 1)
    targets = np.pad(answers, ((0, 0), (2 * pairs + gap, 0)), constant_values=UNSCORED)
    return torch.from_numpy(ids), torch.from_numpy(targets)


def lookback_rows(rows: int, steps_back: int, seed: int) -> tuple[Tensor, Tensor]:
    """Returns ids and targets, (rows, 2 × steps_back). The id i asks for the id i + 1 steps back.

    Only the second half is scored, because there every question has an answer.
    """
    ids = np.random.default_rng(seed).integers(steps_back, size=(rows, 2 * steps_back))
    targets = np.take_along_axis(ids, np.arange(2 * steps_back) - ids - 1, 1)
    targets[:, :steps_back] = UNSCORED
    return torch.from_numpy(ids), torch.from_numpy(targets)
