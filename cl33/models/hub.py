"""Loads a plain causal language model from the Hugging Face Hub, or from a folder."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from cl33.bundle.download import explain
from cl33.bundle.peer import require_complete_files, split_revision
from cl33.errors import AuditError
from cl33.models.native import NativeBinding

# Even without their tensors, a million layers take minutes and gigabytes to build.
MAX_LAYERS = 1000
# No format stores a parameter in less than a bit.
MAX_PARAMETERS_A_BYTE = 8


class HubBinding(NativeBinding):
    """`name` is NAME[@REVISION] on the Hub, or a folder. None of the model's own code runs."""

    def __init__(self, name: str, device: torch.device) -> None:
        from cl33.models.plain import PlainLM

        try:
            with _quiet_transformers():
                self.network = _load(name)
        except AuditError:
            raise
        except Exception as error:  # Transformers passes on those of the Hub client and of torch.
            require_complete_files(name)
            raise AuditError(f"{name}: cannot load it as a causal LM: {explain(error)}") from error
        evidence = f"{type(self.network).__name__}; the input of its output layer stands in for Bs"
        super().__init__(PlainLM(self.network), device, evidence)

    @cached_property
    def sha256(self) -> str:
        """Hashes the config and the weights. A branch or a folder can change under its name."""
        digest = hashlib.sha256(self.network.config.to_json_string().encode())
        for key, tensor in self.network.state_dict().items():
            digest.update(key.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _load(name: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    repository, revision = split_revision(name)
    options = {"revision": revision, "trust_remote_code": False}
    config = AutoConfig.from_pretrained(repository, **options)
    if config.is_encoder_decoder:  # Transformers would load the decoder alone, and score nonsense.
        raise AuditError(f"{name}: not a causal LM: it is an encoder with a decoder")
    _require_plausible_size(name, config)
    network, info = AutoModelForCausalLM.from_pretrained(
        repository,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
        **options,
    )
    if info["mismatched_keys"]:
        key, stored, wanted = min(info["mismatched_keys"])
        raise AuditError(
            f"{name}: {key} has shape {[*stored]}, and its config asks for {[*wanted]}"
        )
    if info["missing_keys"]:
        raise AuditError(f"{name}: not a causal LM: it has no {min(info['missing_keys'])}")
    if not hasattr(network.get_output_embeddings(), "weight"):
        raise AuditError(f"{name}: {type(network).__name__} has no single output layer")
    if surplus := _surplus_layers(network, info["unexpected_keys"]):
        raise AuditError(f"{name}: holds {min(surplus)}, for which its config has too few layers")
    return network


def _require_plausible_size(name: str, config: Any) -> None:
    """Refuses a config that asks for far more than its files hold, before anything is allocated."""
    from transformers import AutoModelForCausalLM

    layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
    if layers > MAX_LAYERS:
        raise AuditError(f"{name}: its config asks for {layers:,} layers; at most {MAX_LAYERS:,}")
    files = [*Path(name).glob("*.safetensors"), *Path(name).glob("*.bin")]
    if stored := sum(file.stat().st_size for file in files):
        with torch.device("meta"):
            wanted = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if (count := wanted.num_parameters()) > stored * MAX_PARAMETERS_A_BYTE:
            require_complete_files(name)
            cause = f"its config asks for {count:,} parameters, and its files hold {stored:,} bytes"
            raise AuditError(f"{name}: {cause}")


def _surplus_layers(network: Any, unused_keys: set[str]) -> list[str]:
    """Finds stored layers that the config leaves out. Other unused tensors are harmless."""
    next_layers = tuple(
        f"{path}.{len(module)}."
        for root in (network, network.base_model)  # A file may name its tensors from either.
        for path, module in root.named_modules()
        if isinstance(module, torch.nn.ModuleList)
    )
    return [key for key in unused_keys if key.startswith(next_layers)]


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its report on a bad checkpoint takes dozens of lines, and we give the cause in one."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous = logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"delay": 5})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
        logging.set_verbosity(verbosity)
