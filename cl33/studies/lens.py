"""The Jacobian lens: how much each part of the record moves the next token's log-probability.

A coefficient's sensitivity is the square of its gradient times its variance along the row. So it
does not depend on the scale at which a model emits a stream, and needs no unusual input.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cl33.errors import AuditError, Unsupported, first_line
from cl33.measure.figure import Figure, Sums
from cl33.measure.protocol import OperatorModel, model_logits
from cl33.oplm.record import Record

# The lens looks at a row's first positions, and draws its sample from the later half of them.
MAX_POSITIONS = 256
SAMPLED_POSITIONS = 4
SEED = 0
# Each band of distances starts here, and ends where the next one starts.
DISTANCES = {"0": 0, "1": 1, "2_to_7": 2, "8_to_63": 8, "64_up": 64}
# Finite differences must match the gradient to this share of its length, at one of these steps.
# They are in standard deviations: a large one meets curvature, and a small one meets rounding.
TOLERANCE, STEPS = 0.05, (1e-2, 1e-3, 1e-4)


class _KeepingGradients(TorchFunctionMode):
    """Enables autograd for each operation, since foreign code may call `no_grad` inside a pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "grad" in getattr(func, "__name__", ""):
            return func(*args, **(kwargs or {}))
        with torch.enable_grad():
            return func(*args, **(kwargs or {}))


class Lens:
    """One pass over `ids`, (rows, time + 1), from which any position's gradient can be taken."""

    def __init__(self, model: OperatorModel, ids: Tensor) -> None:
        self.model, self.text, self.targets = model, ids[:, :-1].contiguous(), ids[:, 1:]
        streams = model.emit(self.text)
        if len({stream.shape for stream in streams}) > 1:
            raise Unsupported("the lens takes a record of three streams of one shape")
        self.record = torch.stack(list(streams), 2)  # (rows, time, 3, blocks, 15)
        self.spread = self.record.std(1, keepdim=True, correction=0)
        self.offset = torch.zeros_like(self.record, requires_grad=True)
        try:
            with _KeepingGradients():
                self.logits = self._logits(self.offset)
        except torch.OutOfMemoryError:  # The caller halves the batch.
            raise
        except (RuntimeError, AuditError) as error:
            raise Unsupported(
                f"the model cannot run with gradients: {first_line(error)}"
            ) from error
        if not self.logits.features.requires_grad:
            raise Unsupported(
                "the model's code cuts the gradient between its record and its logits"
            )

    def _logits(self, offset: Tensor) -> Any:
        """`offset` is added to the record, in units of each coefficient's standard deviation."""
        moved = (self.record + offset * self.spread).unbind(2)
        return model_logits(
            self.model, self.text, lambda _: Record(*(one.clone() for one in moved))
        )

    def _log_probabilities(self, logits: Any, positions: Tensor) -> Tensor:
        rows = torch.arange(len(self.text), device=self.text.device)
        features = logits.features.unflatten(0, self.text.shape)[rows, positions]
        return logits.head(features).double().log_softmax(-1)[rows, self.targets[rows, positions]]

    def gradient(self, positions: Tensor) -> Tensor:
        """Takes one position of each row. Returns (rows, time, 3, blocks, 15)."""
        try:
            with torch.enable_grad():
                total = self._log_probabilities(self.logits, positions).sum()
                (gradient,) = torch.autograd.grad(total, self.offset, retain_graph=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Unsupported(f"the model's code has no gradient: {first_line(error)}") from error
        if not total.isfinite():
            raise AuditError("the model's log-probabilities are not finite")
        if not gradient.isfinite().all():  # A sound model can give that, as from sqrt(0).
            raise Unsupported("the model's code has no finite gradient")
        return gradient

    def shares(self, positions: Tensor) -> Tensor:
        """Returns each position's and stream's share of a row's sensitivity, (rows, time, 3)."""
        squares = self.gradient(positions).double().square().sum((3, 4))
        return squares / squares.sum((1, 2), keepdim=True).clamp(min=1e-300)

    @torch.no_grad()
    def require_true_gradient(self, positions: Tensor) -> None:
        """Code that detaches a part of the record gives a gradient, but not the whole one."""
        gradient, random = self.gradient(positions), torch.Generator().manual_seed(SEED)
        direction = torch.randn(gradient.shape, generator=random).to(gradient)
        slope = (gradient * direction).flatten(1).sum(1)
        for step in STEPS:
            up, down = (
                self._log_probabilities(self._logits(size * direction), positions)
                for size in (step, -step)
            )
            if ((up - down) / (2 * step) - slope).norm() <= TOLERANCE * gradient.norm():
                return
        raise Unsupported(
            "the gradient does not match finite differences: the model's code may cut it, or its"
            " scan may be chaotic"
        )


def lens_rows(model: OperatorModel, ids: Tensor, rows: list[int], check: bool) -> Sums:
    """Returns each row's summed shares by stream and then by distance, (rows, 3 + bands)."""
    lens = Lens(model, ids[:, : MAX_POSITIONS + 1])
    time = lens.text.shape[1]
    drawn = [
        np.random.default_rng([SEED, row]).integers(time // 2, time, SAMPLED_POSITIONS)
        for row in rows
    ]
    starts = ids.new_tensor(list(DISTANCES.values()))
    sums: list[Tensor] = []
    for positions in torch.from_numpy(np.stack(drawn, 1)).to(ids.device):
        if check and not sums:
            lens.require_true_gradient(positions)
        shares = lens.shares(positions)
        distances = positions[:, None] - torch.arange(time, device=ids.device)
        bands = (distances[..., None] >= starts).sum(-1) - 1
        by_band = [(shares.sum(2) * (bands == band)).sum(1) for band in range(len(starts))]
        sums.append(torch.cat([shares.sum(1), torch.stack(by_band, 1)], 1))
    return torch.stack(sums).sum(0).cpu().numpy()


def shares_of_each_position(model: OperatorModel, ids: Tensor) -> Tensor:
    """Takes one row, (1, time + 1). Returns (predicting position, position of the record, 3)."""
    lens = Lens(model, ids)
    positions = torch.arange(ids.shape[1] - 1, device=ids.device)[:, None]
    lens.require_true_gradient(positions[-1])
    return torch.cat([lens.shares(position) for position in positions]).cpu()


def lens_figures(sums: Sums, time: int) -> dict[str, Figure]:
    """Returns the mean share of each stream, and of each band that rows of this length reach."""
    totals = sums[:, :3].sum(1)
    if not totals.any():
        raise Unsupported("the output does not move with the record at any sampled position")
    names = [*Record._fields, *(name for name, start in DISTANCES.items() if start < time)]
    return {name: Figure.pooled(sums[:, place], totals, "rate") for place, name in enumerate(names)}
