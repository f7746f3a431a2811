"""The reversible tape: scan a model's rotors forward, and undo them with ηRᵀη."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cl33.errors import AuditError, Unsupported
from cl33.measure.figure import Figure, Sums, nan_unless_finite
from cl33.oplm import algebra

MAX_LENGTH = 1024
PRECISIONS = {"fp32": torch.float32, "float64": torch.float64}
TOLERATED_ERROR = 1e-3
START_SEED = 0
# Products of this many consecutive rotors are tested for preserving η.
DRIFT_STEPS = (1, 2, 4, 8, 16, 32)
# A rotor within this relative distance of SO(3,3) is off by fp32 rounding alone.
ROUNDING = 1e-4


def _defect(rotors: Tensor) -> Tensor:
    """Returns ηRᵀηR − 1, whose entries are those of RᵀηR − η but for their signs."""
    return algebra.inverse(rotors) @ rotors - torch.eye(algebra.DIM).to(rotors)


def _refined(rotors: Tensor) -> Tensor:
    """Widens fp32 rotors to float64, and removes the fp32 rounding that they would otherwise keep.

    Two Newton steps bring each onto the group. One that is further off than rounding is left alone.
    """
    refined = rotors = rotors.double()
    near = _defect(rotors).abs().amax((-2, -1)) <= ROUNDING * rotors.square().amax((-2, -1))
    for _ in range(2):
        refined = refined - refined @ _defect(refined) / 2
    return torch.where(near[..., None, None], refined, rotors)


def _unit(states: Tensor) -> Tensor:
    return states.mul_(states.square().sum(1, keepdim=True).rsqrt_())


def reversal_errors(rotors: Tensor) -> Tensor:
    """Scans L steps forward and back for each L, and returns the worst block's error, (..., time).

    The rotors are (..., time, blocks, 6, 6). A state is kept at unit length, since boosts would
    overflow it. The error is its distance from the start: 2 is the most, and 1.4 leaves nothing.
    """
    random = torch.Generator().manual_seed(START_SEED)
    start = _unit(torch.randn(rotors.shape[-3], algebra.DIM, 1, generator=random).to(rotors))
    # The blocks of all rows take each step together.
    start = start.repeat(rotors.shape[:-4].numel(), 1, 1)
    steps, states = rotors.movedim(-4, 0).flatten(1, -3), [start]
    for rotor in steps:
        states.append(_unit(rotor @ states[-1]))
    # All lengths go back together. Each one joins the others at its own last step.
    tapes = start[..., :0]
    for state, undo in zip(states[:0:-1], algebra.inverse(steps).flip(0), strict=True):
        tapes = _unit(undo @ torch.cat([state, tapes], dim=2))
    # A state that cancelled to nothing is lost, and a rotor that is not finite is a fault.
    errors = (tapes - start).norm(dim=1).nan_to_num(2.0)
    worst = errors.view(*rotors.shape[:-4], -1, len(steps)).amax(-2)
    return worst + nan_unless_finite(rotors.flatten(-4).sum(-1, keepdim=True))


def _drifts(rotors: Tensor) -> Tensor:
    """Returns the largest entry of PᵀηP − η, for float64 products P of DRIFT_STEPS rotors."""
    products, drifts = rotors.double().movedim(-4, 0), []
    none = products.new_zeros(rotors.shape[:-4])
    for _ in DRIFT_STEPS:
        drifts.append(_defect(products).abs().amax((0, -3, -2, -1)) if len(products) else none)
        products = products[1::2] @ products[: len(products) // 2 * 2 : 2]
    return torch.stack(drifts, -1)


def tape_row(rotors: Tensor) -> Sums:
    """Turns each row's rotors, (..., time, blocks, 6, 6), into its drifts and its errors."""
    errors = [reversal_errors(rotors.float()).double(), reversal_errors(_refined(rotors))]
    return torch.cat([_drifts(rotors), *errors], -1).cpu().numpy()


@dataclass(frozen=True)
class Tape:
    """Every figure is that of the worst row and block."""

    rows: Sums  # What `tape_row` returned for each row.

    def errors(self, precision: str) -> Sums:
        """Returns the error of a tape of each length, from 1 upwards."""
        if precision not in PRECISIONS:
            raise AuditError(f"{precision} is not a precision; give {' or '.join(PRECISIONS)}")
        worst = self.rows[:, len(DRIFT_STEPS) :].max(0).reshape(len(PRECISIONS), -1)
        return worst[list(PRECISIONS).index(precision)]

    def final_error(self, precision: str) -> Figure:
        """Returns the error at the full length, with the curve of shorter tapes."""
        errors = self.errors(precision)
        lengths = np.unique(np.geomspace(1, len(errors), 31).round().astype(int))
        figure = Figure(errors[-1] + nan_unless_finite(errors.sum()), "error")
        figure.curve = [(int(length), float(errors[length - 1])) for length in lengths]
        return figure

    def longest(self, precision: str) -> Figure:
        """Returns the length up to which every tape comes back within TOLERATED_ERROR."""
        errors = self.errors(precision)
        steps = (errors <= TOLERATED_ERROR).cumprod().sum()
        return Figure(steps + nan_unless_finite(errors.sum()), "length")

    def drift(self, steps: str) -> Figure:
        known = [str(count) for count in DRIFT_STEPS]
        if steps not in known:
            raise AuditError(f"{steps} is not a number of rotors; give one of {', '.join(known)}")
        if int(steps) > len(self.errors("fp32")):
            raise Unsupported(f"the slice's rows have fewer than {steps} positions")
        return Figure(self.rows[:, known.index(steps)].max(), "error")
