"""The operator record: all that an emitter may hand to its readout."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Record(NamedTuple):
    """Three streams of so(3,3) coefficients, each (rows, time, blocks, 15)."""

    Bs: Tensor
    Bq: Tensor
    Bk: Tensor

    def captured(self) -> Tensor:
        """What a probe reads: [Bs|Bq|Bk] rounded to float16, as fp32 (rows, time, width)."""
        return torch.cat([stream.flatten(2) for stream in self], dim=-1).half().float()


Edit = Callable[[Record], Record]

# Cuts inside the readout. Each leaves the tower's direct view of Bs intact.
INNER_CUTS = ("scan_pinned", "scan_shuffled", "eta_off")
SHUFFLE_SEED = 0


def shuffled_order(length: int) -> Tensor:
    """The order in which `scan_shuffled` hands out rotors. The same for every row."""
    return torch.randperm(length, generator=torch.Generator().manual_seed(SHUFFLE_SEED))
