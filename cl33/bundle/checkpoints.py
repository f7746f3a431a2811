"""Checkpoint files, in our layout or a common trainer's: a state dict, a config and a step."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cl33.bundle.damage import cut_off_cause, incompleteness
from cl33.bundle.files import read_json, replacing
from cl33.bundle.tree import CONFIG_FILE, File
from cl33.errors import AuditError, IntegrityError, first_line
from cl33.process import give_back_freed_memory

# This key of a config marks the checkpoint as one of our own classes.
ARCHITECTURE = "cl33_architecture"
# A checkpoint that was tuned on conversations stores its template under this key.
TEMPLATE_KEY = "chat_template"
NO_CONFIG = f"it holds no config; save the model's settings as {CONFIG_FILE} beside it"
# A checkpoint with one of these keys has a complete config, so config.json is not read.
WHOLE_CONFIG_KEYS = ("config", "cfg")
STEP_KEYS = ("step", "iter_num", "global_step")
# Our safetensors files keep their metadata as JSON under this key of the header. A tensor among the
# metadata is stored with the weights, under this prefix.
HEADER_KEY, METADATA_PREFIX = "cl33", "cl33_metadata."


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    state: dict[str, Tensor]
    metadata: dict[str, Any]  # Everything in the file but the state dict.
    config_beside: dict[str, Any] = field(default_factory=dict)

    @property
    def config(self) -> dict[str, Any]:
        """Merges config.json, Lightning's hyperparameters and the stored config, in that order."""
        lightning = _section(self.metadata, "hyper_parameters")
        found = self.config_beside | lightning
        # If the config was an argument of a Lightning module, it is inside hyper_parameters.
        for holder in (lightning, self.metadata):
            # nanoGPT has the trainer's settings in config, and the model's in model_args.
            found |= _section(holder, *WHOLE_CONFIG_KEYS) | _section(holder, "model_args")
        return found

    @property
    def known_step(self) -> int | None:
        steps = (
            holder.get(key) for holder in (self.metadata, self.config_beside) for key in STEP_KEYS
        )
        return next((step for step in steps if isinstance(step, int)), None)

    @property
    def step(self) -> int:
        if (step := self.known_step) is None:
            raise IntegrityError(f"{self.name}: holds no whole-numbered step")
        return step

    @property
    def training(self) -> dict[str, Any]:
        """The step and, if `cl33 train` made the file, its design, seed and recipe hash."""
        kinds = {"design": str, "seed": int, "recipe_sha256": str}
        stored = self.metadata.get("training")
        pairs = stored.items() if isinstance(stored, Mapping) else ()
        known = {"step": self.known_step, "centred": self.config.get("centred") is True}
        return known | {k: v for k, v in pairs if type(v) is kinds.get(k)}

    def without_wrapper(self) -> "Checkpoint":
        """Drops a prefix that all keys share, such as the "model." of a Lightning module."""
        heads = {key.partition(".")[0] for key in self.state}
        if len(heads) > 1 or not all("." in key for key in self.state):
            return self
        state = {key.partition(".")[2]: tensor for key, tensor in self.state.items()}
        return replace(self, state=state).without_wrapper()

    @property
    def parameters(self) -> int:
        """Counts the floating-point numbers in the state dict. Tied tensors count once."""
        floats = (tensor for tensor in self.state.values() if tensor.is_floating_point())
        return sum({tensor.data_ptr(): tensor.numel() for tensor in floats}.values())

    def not_finite(self) -> list[str]:
        """Names the tensors that hold a NaN or an infinity, apart from masks of −∞."""
        return self._not_finite

    def require_finite(self) -> None:
        if broken := self.not_finite():
            raise AuditError(f"{self.name}: {broken[0]} holds a NaN or an infinity")

    @cached_property
    def _not_finite(self) -> list[str]:
        # The scan below reads every page of the file, so the audit's memory can peak here.
        give_back_freed_memory()

        def is_mask(tensor: Tensor) -> bool:
            if tensor.squeeze().ndim == 1:  # A head's bias may rule out padding tokens with −∞.
                return bool(tensor.max().isfinite())
            length = tensor.shape[-1] if tensor.ndim >= 2 else 0
            if length < 2 or tensor.shape[-2] != length:
                return False
            return bool((tensor == torch.full((length, length), -torch.inf).triu(1)).all())

        return [
            key
            for key, tensor in self.state.items()
            if tensor.is_floating_point() and tensor.numel()
            if not torch.stack(tensor.aminmax()).isfinite().all() and not is_mask(tensor)
        ]


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields (path of keys, value) for each primitive in nested data."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, (*path, str(key)))
    elif isinstance(value, list | tuple):
        for item in value:
            # A list of records is keyed by the names inside each.
            fields = item.values() if isinstance(item, Mapping) else item
            named = isinstance(item, Mapping | list | tuple)
            names = [field for field in fields if isinstance(field, str)] if named else []
            yield from leaves(item, (*path, *names))
    else:
        yield path, value


def _section(holder: dict[str, Any], *keys: str) -> dict[str, Any]:
    found = next((holder[key] for key in keys if key in holder), None)
    return dict(found) if isinstance(found, Mapping) else {}


def read_model(file: File) -> Checkpoint:
    """Reads a model's checkpoint, with the config.json beside it unless it has a config itself."""
    checkpoint = read_checkpoint(file.verified(), file.name)
    beside = file.sibling(CONFIG_FILE)
    if beside.name not in file.tree.hashes or _section(checkpoint.metadata, *WHOLE_CONFIG_KEYS):
        return checkpoint
    return replace(checkpoint, config_beside=read_json(beside.verified()))


def read_checkpoint(path: Path, name: str) -> Checkpoint:
    if cause := incompleteness(path):
        raise IntegrityError(f"{name}: {cause}")
    read = _read_safetensors if name.endswith(".safetensors") else _read_torch
    state, metadata = read(path, name)
    if not state:
        raise IntegrityError(f"{name}: holds no state dict")
    return Checkpoint(name, _unwrapped(state), metadata)


def _read_safetensors(path: Path, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            state = {key: file.get_tensor(key) for key in keys}
            metadata = dict(json.loads((file.metadata() or {}).get(HEADER_KEY, "{}")))
    except (SafetensorError, ValueError, TypeError) as error:
        raise IntegrityError(f"{name}: not a safetensors file: {first_line(error)}") from error
    for key in [key for key in state if key.startswith(METADATA_PREFIX)]:
        metadata[key.removeprefix(METADATA_PREFIX)] = state.pop(key)
    return state, metadata


def _read_torch(path: Path, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Loads with `weights_only`. A file that this refuses is never tried again without it."""
    try:
        mapped = zipfile.is_zipfile(path)
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        kind = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a {kind[1]}" if kind else "is not a torch checkpoint of plain data"
        raise IntegrityError(f"{name}: {cause}; only tensors and primitives are loaded") from error
    except Exception as error:  # A damaged file fails in many ways.
        if isinstance(error, EOFError) or "unexpected EOF" in str(error):  # torch's older format
            raise IntegrityError(f"{name}: {cut_off_cause(path)}") from error
        raise IntegrityError(f"{name}: not a torch checkpoint: {first_line(error)}") from error
    if not isinstance(contents, Mapping):
        raise IntegrityError(f"{name}: holds a {type(contents).__name__}, not a dict")

    nested = [key for key, value in contents.items() if _is_state_dict(value)]
    if "pytorch-lightning_version" in contents and "state_dict" in nested:
        # Lightning loads that one, whatever its callbacks keep.
        nested.sort(key=lambda key: key != "state_dict")
    elif len(nested) > 1:
        raise AuditError(f"{name}: holds the state dicts {', '.join(map(str, nested))}; keep one")
    loose = {key: value for key, value in contents.items() if isinstance(value, Tensor)}
    metadata = {key: value for key, value in contents.items() if key not in (nested or loose)}
    return dict(contents[nested[0]] if nested else loose), metadata


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    tensors = [item for item in value.values() if isinstance(item, Tensor)]
    return len(tensors) == len(value) and any(tensor.ndim >= 2 for tensor in tensors)


def _unwrapped(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Removes the prefixes that `torch.compile` and data parallelism add to the keys."""
    plain = {str(key).replace("_orig_mod.", ""): value for key, value in state.items()}
    if all(key.startswith("module.") for key in plain):
        plain = {key.removeprefix("module."): value for key, value in plain.items()}
    return plain if len(plain) == len(state) else state


class without_initialising(TorchFunctionMode):
    """Skips random initialisation, which is wasted on a model that is about to be loaded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        draws = getattr(func, "__name__", "").endswith(("normal_", "uniform_"))
        if draws and isinstance(target, nn.Parameter):
            return target
        return func(*args, **(kwargs or {}))


def load_strictly(module: nn.Module, checkpoint: Checkpoint) -> None:
    """Uses the file's fp32 tensors without a copy, and widens those in half precision."""
    widened: dict[tuple[int, torch.Size], Tensor] = {}  # This keeps tied tensors tied.
    state = {
        key: widened.setdefault((tensor.data_ptr(), tensor.shape), tensor.float())
        if tensor.dtype in (torch.float16, torch.bfloat16)
        else tensor
        for key, tensor in checkpoint.state.items()
    }
    # A safetensors file stores a tied tensor under only one of its names.
    wanted = module.state_dict(keep_vars=True)
    stored = {id(tensor): state[key] for key, tensor in wanted.items() if key in state}
    state = {key: stored[id(one)] for key, one in wanted.items() if id(one) in stored} | state
    try:
        module.load_state_dict(state, strict=True, assign=True)
    except RuntimeError as error:
        cause = " ".join(str(error).partition(":")[2].split())[:160]
        message = f"{checkpoint.name}: does not load strictly into {type(module).__name__}"
        raise IntegrityError(f"{message} ({cause})") from error
    module.eval().requires_grad_(False)


def save_checkpoint(
    path: Path, module: nn.Module, config: BaseModel, step: int, **extras: Any
) -> None:
    """Saves in float16, which halves a bundle. Every figure is measured on the stored weights."""
    state = module.state_dict(keep_vars=True)
    halves = {id(value): value.detach().cpu().half() for value in state.values()}
    stored = {key: halves[id(value)] for key, value in state.items()}  # Tied tensors stay tied.
    settings = {ARCHITECTURE: type(module).__name__, **config.model_dump()}
    metadata = {"config": settings, "step": step, **extras}
    with replacing(path) as scratch, scratch.open("wb") as file:
        if path.suffix == ".safetensors":
            file.write(_as_safetensors(stored, metadata))
        else:  # Given a path, torch would store the scratch file's name in the archive.
            torch.save({"model_state": stored, **metadata}, file)


def _as_safetensors(state: dict[str, Tensor], metadata: dict[str, Any]) -> bytes:
    """The format allows no shared memory, so a tied tensor keeps only its first name."""
    first_names = {id(tensor): key for key, tensor in reversed(state.items())}
    tensors = {key: state[key].contiguous() for key in first_names.values()}
    plain = {key: one for key, one in metadata.items() if not isinstance(one, Tensor)}
    tensors |= {METADATA_PREFIX + key: one for key, one in metadata.items() if key not in plain}
    return save(tensors, {HEADER_KEY: json.dumps(plain)})
