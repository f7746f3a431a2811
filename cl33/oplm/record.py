"""The operator record, which is all that the emitter passes to the readout."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Record(NamedTuple):
    """Three streams of so(3,3) coefficients, each (rows, time, blocks, 15)."""

    Bs: Tensor
    Bq: Tensor
    Bk: Tensor

    def clone(self) -> "Record":
        return Record(*(stream.clone() for stream in self))

    def captured(self) -> Tensor:
        """Returns what a probe reads: [Bs|Bq|Bk] rounded to float16, (rows, time, width)."""
        return torch.cat([stream.flatten(2) for stream in self], dim=-1).half().float()


class RecordedText(NamedTuple):
    """The record of one text. Each stream is (tokens, blocks, 15), on the CPU."""

    Bs: Tensor
    Bq: Tensor
    Bk: Tensor
    tokens: list[str]
    ids: list[int]


Edit = Callable[[Record], Record]

SHUFFLE_SEED = 0


def shuffled_order(length: int) -> Tensor:
    """Returns the order in which `scan_shuffled` applies the rotors. Every row gets the same."""
    return torch.randperm(length, generator=torch.Generator().manual_seed(SHUFFLE_SEED))
