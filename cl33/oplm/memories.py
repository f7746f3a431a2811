"""The wedge memory and the tape memory. We know only their names, so each is our own reading.

Both are causal, see nothing but the record, and give one vector for each block and position.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .algebra import COEFFICIENTS, DIM, apply, eta, generator, inverse, wedge, widened


def wedge_recall(keys: Tensor, values: Tensor, queries: Tensor, log_decay: Tensor) -> Tensor:
    """Contracts M_t = decay × M_{t−1} + key_t ∧ value_t with query_t, under η.

    The vectors are (rows, time, blocks, 6), and `log_decay` is (blocks,).
    """
    steps = torch.arange(keys.shape[1], device=keys.device)
    age = steps[:, None] - steps
    weights = (log_decay[:, None, None] * age.clamp(min=0)).exp() * (age >= 0)
    stored = torch.einsum("bts,rsbc->rtbc", weights, wedge(keys, values))
    return apply(generator(stored), queries)


class WedgeMemory(nn.Module):
    """With `pairs`, each value is stored under the key of the position before it."""

    def __init__(self, blocks: int, pairs: bool = False) -> None:
        super().__init__()
        self.pairs = pairs
        self.vectors = nn.Linear(3 * blocks * COEFFICIENTS, 3 * blocks * DIM, bias=False)
        # The decays start between 0.9 and 0.99, as the sigmoids of these.
        self.decay = nn.Parameter(torch.linspace(2.2, 4.6, blocks))

    def forward(self, flat_record: Tensor) -> Tensor:
        vectors = widened(self.vectors(flat_record))
        keys, values, queries = vectors.unflatten(-1, (3, -1, DIM)).unbind(2)
        if self.pairs:
            # Keys and queries are time-like and values space-like. So a query is orthogonal to
            # every value, and reads a sum of values, each weighed by its key's cosine with it.
            space = eta(values) > 0
            keys, queries = (F.normalize(part * ~space, dim=-1) for part in (keys, queries))
            keys, values = F.pad(keys, (0, 0, 0, 0, 1, 0))[:, :-1], values * space
        read = wedge_recall(keys, values, queries, F.logsigmoid(widened(self.decay)))
        return read / (1 + read.square().sum(-1, keepdim=True)).sqrt()  # The sum has no bound.


def earlier_states(rotors: Tensor, states: Tensor, depth: int) -> Iterator[Tensor]:
    """Yields the states of 1, 2, … `depth` steps earlier, by undoing rotors with ηRᵀη.

    Each is (rows, time, blocks, 6). Before the first position there is only the starting state.
    """
    time, identity = rotors.shape[1], torch.eye(DIM).to(rotors)
    before = identity.expand(len(rotors), depth, *rotors.shape[2:])
    undoing = torch.cat([before, inverse(rotors)], 1)
    for back in range(depth):
        undone = undoing[:, depth - back : depth - back + time]
        states = F.normalize((undone * states[..., None, :]).sum(-1), dim=-1)
        yield states


class TapeMemory(nn.Module):
    """The record chooses among the earlier states, by how far back and by what they hold.

    With `steps`, it chooses among the directions of the steps into those states. A state depends
    on every token before it, while a step depends mostly on one.
    """

    def __init__(self, blocks: int, depth: int, steps: bool = False) -> None:
        super().__init__()
        self.depth, self.steps = depth, steps
        self.choice = nn.Linear(3 * blocks * COEFFICIENTS, blocks * (depth + DIM))

    def forward(self, flat_record: Tensor, rotors: Tensor, states: Tensor) -> Tensor:
        choice = self.choice(flat_record).unflatten(-1, (-1, self.depth + DIM))
        by_distance, query = choice.split([self.depth, DIM], -1)
        earlier = torch.stack(list(earlier_states(rotors, states, self.depth + self.steps)), -2)
        if self.steps:  # The floor keeps a step of mere rounding error from becoming a direction.
            earlier = F.normalize(earlier.diff(dim=-2), dim=-1, eps=1e-3)
        weights = (by_distance + (earlier * query[..., None, :]).sum(-1)).softmax(-1)
        return (weights[..., None] * earlier).sum(-2)
