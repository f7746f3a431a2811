"""Loads a plain causal language model from the Hugging Face Hub."""

import torch

from cl33.binding.native import NativeBinding
from cl33.bundle.download import explain
from cl33.bundle.peer import split_revision
from cl33.errors import AuditError


class HubBinding(NativeBinding):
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
