"""Wraps a module that already implements `OperatorModel`, and so needs no adapter."""

from typing import Any

import torch
from torch import nn

from cl33.bundle.checkpoints import Checkpoint
from cl33.errors import ADAPTER_HELP, AuditError
from cl33.measure.protocol import BoundProbe, OperatorModel


class NativeBinding:
    switch = None
    context_is_a_guess = False

    def __init__(self, module: Any, device: torch.device, evidence: str) -> None:
        self.module: nn.Module = module.eval().requires_grad_(False).to(device)
        self.model: OperatorModel = module
        self.evidence = [evidence]

    def probe(self, checkpoint: Checkpoint, script: object) -> BoundProbe:
        raise AuditError(f"{checkpoint.name}: not a probe that cl33 trained; {ADAPTER_HELP}")
