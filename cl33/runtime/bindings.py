"""Chooses how to run a checkpoint: with our own classes, an adapter, or its author's code."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from cl33.bundle.checkpoints import ARCHITECTURE, Checkpoint
from cl33.bundle.settings import Settings
from cl33.bundle.tree import File
from cl33.errors import ADAPTER_HELP, AuditError
from cl33.foreign.adapter import AdapterBinding
from cl33.foreign.search.binder import FoundBinding
from cl33.foreign.search.switch import Switch
from cl33.foreign.witness.code import Code
from cl33.measure.protocol import Decoder, OperatorModel
from cl33.models.own import OwnBinding, has_our_tensors
from cl33.record import Record

Emit = Callable[[Tensor], Record]


class Binding(Protocol):
    """A checkpoint behind the `OperatorModel` protocol. `evidence` tells the report how."""

    model: OperatorModel
    evidence: list[str]
    context_is_a_guess: bool

    @property
    def module(self) -> nn.Module:
        """The module that holds the model's parameters."""

    @property
    def switch(self) -> Switch | None: ...

    def probe(self, file: File, checkpoint: Checkpoint) -> tuple[Decoder, Emit]:
        """Loads a probe that cl33 did not train, and the function that computes its input."""


def bind(file: File, checkpoint: Checkpoint, device: torch.device, settings: Settings) -> Binding:
    if ARCHITECTURE in checkpoint.config and not settings.adapter:
        return OwnBinding(checkpoint, device)
    code = Code(file.tree, settings.trust_code)
    if settings.adapter:
        return AdapterBinding(code, settings.adapter, checkpoint, device)
    if not code.sources and not code.withheld:
        if has_our_tensors(checkpoint):  # With code beside it, it might be a changed copy of ours.
            return OwnBinding(checkpoint, device)
        raise AuditError(
            f"{file.name}: not a checkpoint of cl33's own model, and no Python file is listed"
            f" beside it; add the model's code, or {ADAPTER_HELP}"
        )
    return FoundBinding(code, file, checkpoint, device)
