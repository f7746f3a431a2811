"""Loads a checkpoint or a probe that cl33 itself trained."""

from typing import Any

import torch

from cl33.binding.native import NativeBinding
from cl33.bundle.checkpoints import ARCHITECTURE, Checkpoint, load_strictly, without_initialising
from cl33.bundle.files import validate
from cl33.errors import IntegrityError
from cl33.model.config import LMConfig, ProbeConfig
from cl33.model.probe import ACTIVATIONS, Probe


def _own_config(checkpoint: Checkpoint, architecture: str) -> dict[str, Any]:
    config = checkpoint.config
    if (found := config.pop(ARCHITECTURE)) != architecture:
        raise IntegrityError(f"{checkpoint.name}: holds a {found} where a {architecture} belongs")
    return config


def own_probe(checkpoint: Checkpoint, device: torch.device) -> Probe:
    config = validate(ProbeConfig, _own_config(checkpoint, "Probe"), checkpoint.name)
    if config.activation not in ACTIVATIONS:
        raise IntegrityError(f"{checkpoint.name}: unknown activation {config.activation}")
    with torch.device("meta"):
        probe = Probe(config)
    load_strictly(probe, checkpoint)
    return probe.to(device)


class OwnBinding(NativeBinding):
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        from cl33.model.lm import OperatorLM  # transformers takes seconds to import

        config = validate(LMConfig, _own_config(checkpoint, "OperatorLM"), checkpoint.name)
        with without_initialising():
            model = OperatorLM(config)
        load_strictly(model, checkpoint)
        super().__init__(model, device, "cl33's own OperatorLM, as the checkpoint's config says")
