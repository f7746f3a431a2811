"""Loads a plain causal language model from the Hugging Face Hub, or from a folder."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from cl33.bundle.damage import incompleteness
from cl33.bundle.download import explain
from cl33.bundle.hub_model import (
    WEIGHT_FILES,
    download_model,
    refuse_adapter,
    require_complete_files,
    shards,
    split_revision,
)
from cl33.bundle.inputs import reading
from cl33.bundle.tree import verify_listed
from cl33.errors import AuditError
from cl33.models.binding import Binding

# Even without their tensors, a million layers take minutes and gigabytes to build.
MAX_LAYERS = 1000
# No format stores a parameter in less than a bit.
MAX_PARAMETERS_A_BYTE = 8
# No next-token logit depends on these: buffers that old versions saved, and other tasks' heads.
_NEVER_USED = (
    r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|\.inv_freq$|\.position_ids$"
    r"|(^|\.)(pooler|seq_relationship|multiple_choice_head|v_head)\."
)


class HubBinding(Binding):
    """`name` is NAME[@REVISION] on the Hub, or a folder. None of the model's own code runs."""

    def __init__(self, name: str, device: torch.device) -> None:
        from cl33.models.plain import PlainLM

        try:
            with quiet_transformers():
                self.network = _load(name)
        except AuditError:
            raise
        except Exception as error:  # Transformers passes on the errors of many libraries.
            require_complete_files(name)
            raise AuditError(f"{name}: cannot load it as a causal LM: {explain(error)}") from error
        evidence = f"{type(self.network).__name__}; the input of its output layer stands in for Bs"
        self._adopt(PlainLM(self.network), self.network, device, evidence)

    @cached_property
    def sha256(self) -> str:
        """Hashes the config and the weights. A branch or a folder can change under its name."""
        digest = hashlib.sha256(self.network.config.to_json_string().encode())
        for key, tensor in self.network.state_dict().items():
            digest.update(key.encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _folder(name: str) -> Path:
    """Returns the model's folder, verified. A model on the Hub is downloaded first."""
    if not (folder := Path(name)).is_dir():
        folder = download_model(*split_revision(name)).parent
        verify_listed(folder, lambda file: (folder / file).exists())
        return folder
    verify_listed(folder, lambda _: True)
    refuse_adapter(folder, name)
    _require_one_model(folder)
    return folder


def _require_one_model(folder: Path) -> None:
    """Weights in a second format must be the same, since `transformers` ignores them."""
    from transformers.modeling_utils import load_state_dict

    def tensors(weights: Path) -> dict[str, torch.Tensor]:
        files = [folder / name for name in shards(weights)]
        # A clone often leaves one format's files out, or as Git LFS pointers.
        whole = (file for file in files if file.exists() and not incompleteness(file))
        return {key: one for file in whole for key, one in load_state_dict(str(file)).items()}

    found = [folder / name for name in WEIGHT_FILES if (folder / name).exists()]
    for other in found[1:]:
        first, second = tensors(found[0]), tensors(other)
        pairs = [(first[key], second[key]) for key in first.keys() & second.keys()]
        is_same = all(a.to(b.dtype).equal(b) or b.to(a.dtype).equal(a) for a, b in pairs)
        if first and second and not (pairs and is_same):
            raise AuditError(f"{other}: holds other weights than {found[0].name}; keep only one")


def _load(name: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = _folder(name)
    reading(*folder.iterdir(), folder)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.is_encoder_decoder:  # Transformers would load the decoder alone, and score nonsense.
        raise AuditError(f"{name}: not a causal LM: it is an encoder with a decoder")
    _require_plausible_size(name, folder, config)
    network, info = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
        trust_remote_code=False,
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
    if unused := _left_out(config, info["unexpected_keys"]):
        raise AuditError(f"{name}: holds {min(unused)}, which its config leaves out of the model")
    return network


def _require_plausible_size(name: str, folder: Path, config: Any) -> None:
    """Refuses a config that asks for far more than its files hold, before anything is allocated."""
    from transformers import AutoModelForCausalLM

    layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
    if layers > MAX_LAYERS:
        raise AuditError(f"{name}: its config asks for {layers:,} layers; at most {MAX_LAYERS:,}")
    files = [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
    if stored := sum(file.stat().st_size for file in files):
        with torch.device("meta"):
            wanted = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if (count := wanted.num_parameters()) > stored * MAX_PARAMETERS_A_BYTE:
            require_complete_files(name)
            cause = f"its config asks for {count:,} parameters, and its files hold {stored:,} bytes"
            raise AuditError(f"{name}: {cause}")


def _left_out(config: Any, unused_keys: set[str]) -> list[str]:
    """Returns the unused tensors, apart from parts that the config declares beside the LM."""
    text, declared = config.get_text_config(), []
    for key, count in text.to_dict().items():
        if re.search("nextn|mtp", key) and isinstance(count, int) and 0 < count < MAX_LAYERS:
            # Multi-token prediction has a module of its own, or the layers after the last.
            last = text.num_hidden_layers
            declared += ["mtp", *(rf"layers\.{last + extra}\." for extra in range(count))]
    if text is not config:
        declared.append("vision|visual|audio|projector")
    harmless = "|".join([_NEVER_USED, *declared])
    return [key for key in unused_keys if not re.search(harmless, key)]


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silences the long loading report of `transformers`, since we give the cause in one line."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous = logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"delay": 5, "disable": None})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
        logging.set_verbosity(verbosity)
