"""From a checkpoint to a model and its probe: our own classes, or other people's code."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from cl33.bundle.checkpoints import ARCHITECTURE, Checkpoint, load_strictly, without_initialising
from cl33.bundle.download import explain
from cl33.bundle.files import validate
from cl33.bundle.foreign import ADAPTER_HELP
from cl33.bundle.foreign.adapter import AdapterBinding
from cl33.bundle.foreign.binder import FoundBinding
from cl33.bundle.foreign.code import Code
from cl33.bundle.foreign.switch import Switch
from cl33.bundle.peer import split_revision
from cl33.bundle.settings import Settings
from cl33.bundle.tree import File
from cl33.errors import AuditError, IntegrityError
from cl33.measure.protocol import Decoder, OperatorModel
from cl33.model.config import LMConfig, ProbeConfig
from cl33.model.probe import ACTIVATIONS, Probe
from cl33.record import Record

Emit = Callable[[Tensor], Record]


class Binding(Protocol):
    """One way of giving a checkpoint our protocol, with the evidence for it."""

    model: OperatorModel
    evidence: list[str]
    context_is_a_guess: bool

    @property
    def module(self) -> nn.Module:
        """What holds the model's parameters."""

    @property
    def switch(self) -> Switch | None: ...

    def probe(self, file: File, checkpoint: Checkpoint) -> tuple[Decoder, Emit]:
        """A probe that is not of our making, and what gives it the record of some ids."""


def bind(file: File, checkpoint: Checkpoint, device: torch.device, settings: Settings) -> Binding:
    if ARCHITECTURE in checkpoint.config and not settings.adapter:
        return OwnBinding(checkpoint, device)
    code = Code(file.tree, settings.trust_code)
    if settings.adapter:
        return AdapterBinding(code, settings.adapter, checkpoint, device)
    if not code.sources and not code.withheld:
        raise AuditError(
            f"{file.name}: not a checkpoint of cl33's own model, and no Python file is listed"
            f" beside it; add the model's code, or {ADAPTER_HELP}"
        )
    return FoundBinding(code, file, checkpoint, device)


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


class _NativeBinding:
    """A module that has the protocol as it is."""

    switch = None
    context_is_a_guess = False

    def __init__(self, module: Any, device: torch.device, evidence: str) -> None:
        self.module: nn.Module = module.eval().requires_grad_(False).to(device)
        self.model: OperatorModel = module
        self.evidence = [evidence]

    def probe(self, file: File, checkpoint: Checkpoint) -> tuple[Decoder, Emit]:
        raise AuditError(f"{file.name}: not a probe that cl33 trained; {ADAPTER_HELP}")


class OwnBinding(_NativeBinding):
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        from cl33.model.lm import OperatorLM  # transformers takes seconds to import

        config = validate(LMConfig, _own_config(checkpoint, "OperatorLM"), checkpoint.name)
        with without_initialising():
            model = OperatorLM(config)
        load_strictly(model, checkpoint)
        super().__init__(model, device, "cl33's own OperatorLM, as the checkpoint's config says")


class HubBinding(_NativeBinding):
    """A plain causal LM, by its name[@revision] on the Hub or its folder. None of its code runs."""

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM

        from cl33.model.plain import PlainLM

        repository, revision = split_revision(name)
        try:
            network, info = AutoModelForCausalLM.from_pretrained(
                repository,
                revision=revision,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:  # transformers passes on those of the Hub client and of torch
            raise AuditError(f"{name}: cannot load it as a causal LM: {explain(error)}") from error
        if info["missing_keys"]:
            raise AuditError(f"{name}: not a causal LM: it has no {min(info['missing_keys'])}")
        evidence = f"{type(network).__name__}; its last hidden state stands in for Bs"
        super().__init__(PlainLM(network), device, evidence)
