"""Wraps a module that already implements `OperatorModel`, and so needs no adapter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cl33.bundle.checkpoints import Checkpoint
from cl33.bundle.tree import File
from cl33.errors import ADAPTER_HELP, AuditError
from cl33.measure.protocol import Decoder, OperatorModel
from cl33.record import Record


class NativeBinding:
    switch = None
    context_is_a_guess = False

    def __init__(self, module: Any, device: torch.device, evidence: str) -> None:
        self.module: nn.Module = module.eval().requires_grad_(False).to(device)
        self.model: OperatorModel = module
        self.evidence = [evidence]

    def probe(
        self, file: File, checkpoint: Checkpoint
    ) -> tuple[Decoder, Callable[[Tensor], Record]]:
        raise AuditError(f"{file.name}: not a probe that cl33 trained; {ADAPTER_HELP}")
