"""Checkpoints as safetensors files. Ours keep their config and step in the file's header."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from cl33.errors import IntegrityError, first_line

SUFFIX = ".safetensors"
HEADER_KEY = "cl33"
# A header holds only text, so a tensor among the metadata is stored under this prefix.
METADATA = "cl33_metadata."


def encode(state: dict[str, Tensor], metadata: dict[str, Any]) -> bytes:
    """The format allows no shared memory, so a tied tensor keeps only its first name."""
    first_names = {id(tensor): key for key, tensor in reversed(state.items())}
    tensors = {key: state[key].contiguous() for key in first_names.values()}
    tensors |= {METADATA + key: one for key, one in metadata.items() if isinstance(one, Tensor)}
    plain = {key: one for key, one in metadata.items() if not isinstance(one, Tensor)}
    return save(tensors, {HEADER_KEY: json.dumps(plain)})


def read(path: Path, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the state dict, and everything else in the file."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {key: file.get_tensor(key) for key in names}
            metadata = dict(json.loads((file.metadata() or {}).get(HEADER_KEY, "{}")))
    except (SafetensorError, ValueError, TypeError) as error:
        raise IntegrityError(f"{name}: not a safetensors file: {first_line(error)}") from error
    for key in [key for key in tensors if key.startswith(METADATA)]:
        metadata[key.removeprefix(METADATA)] = tensors.pop(key)
    if not tensors:
        raise IntegrityError(f"{name}: holds no state dict")
    return tensors, metadata
