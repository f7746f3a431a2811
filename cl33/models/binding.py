"""What an audit holds of a loaded model, and how it gets that model's figures."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cl33.measure.decoding import Decoding
from cl33.measure.figure import Figure
from cl33.measure.protocol import OperatorModel
from cl33.measure.scoring import Score


class Binding:
    """A checkpoint behind the `OperatorModel` protocol. `evidence` tells the report how."""

    model: OperatorModel
    module: nn.Module  # It holds the parameters, and the names of cuts are relative to it.
    evidence: list[str]
    context_is_a_guess = False

    def _adopt(self, model: Any, module: nn.Module, device: torch.device, evidence: str) -> None:
        """For a module that already implements the protocol."""
        self.model = model.eval().requires_grad_(False).to(device)
        self.module, self.evidence = module, [evidence]


class Route:
    """Where the figures of one slice come from. Here they all come from `ours`: our own passes.

    Other people's code has two more routes, in `foreign/routes.py`.
    """

    caution = ""  # What a reader of any of the figures should know.
    is_authors_protocol = False  # Whether the model's author chose these very rows and windows.

    def require_record(self) -> None:
        """Raises unless our passes may read and edit the record on these rows."""

    def score(self, cut: object, ours: Callable[[], Score]) -> Score:
        return ours()

    def decode(self, cut: object, ours: Callable[[], Decoding]) -> Decoding:
        return ours()

    def gap(self, ours: Callable[[], Figure]) -> Figure:
        """Returns how far the ops-off switch, or the probe, is from what the paper says of it."""
        return ours()
