"""Loads a model or a probe that cl33 itself trained.

A config is compared with the file's tensors before anything is allocated, because a small file
can ask for an enormous model.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, TypeVar

import torch
from torch import nn

from cl33.bundle.checkpoints import (
    ARCHITECTURE,
    NO_CONFIG,
    Checkpoint,
    load_strictly,
    without_initialising,
)
from cl33.bundle.files import validate
from cl33.errors import AuditError, IntegrityError
from cl33.models.binding import Binding
from cl33.models.config import LMConfig, ProbeConfig
from cl33.oplm.probe import ACTIVATIONS, Probe

Module = TypeVar("Module", bound=nn.Module)
# These keys identify our architecture in a checkpoint that another trainer wrote.
OUR_TENSORS = {"emitter.backbone.embed_tokens.weight", "readout.start", "readout.sharpness"}
# Up to release 0.4 the head was no module, and its tensors had these names.
RENAMED = {"untied": "lm_head.weight", "head_bias": "lm_head.bias"}


def has_our_tensors(checkpoint: Checkpoint) -> bool:
    return checkpoint.without_wrapper().state.keys() >= OUR_TENSORS


def _model_settings(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """Drops a trainer's own settings, but keeps a near miss of ours so that validation fails."""
    fields = LMConfig.model_fields
    if not settings.keys() & fields:
        raise AuditError(f"{checkpoint.name}: {NO_CONFIG}")
    if ARCHITECTURE in checkpoint.config and checkpoint.config == checkpoint.metadata.get("config"):
        return settings
    return {
        key: one for key, one in settings.items() if get_close_matches(str(key), fields, 1, 0.85)
    }


def _stored_config(
    checkpoint: Checkpoint, classes: Collection[str], role: str
) -> tuple[str, dict[str, Any]]:
    """Returns the name of the stored class, which must be one of `classes`, and its settings."""
    config = checkpoint.config
    if (found := str(config.pop(ARCHITECTURE, "OperatorLM"))) not in classes:
        raise IntegrityError(f"{checkpoint.name}: holds a {found} where a {role} belongs")
    return found, config


def _misfit(checkpoint: Checkpoint, cause: str) -> IntegrityError:
    return IntegrityError(f"{checkpoint.name}: its config does not fit its tensors: {cause}")


def _require_layers(checkpoint: Checkpoint, layers: int) -> None:
    """Even on the meta device each layer takes time to build, so they are counted first."""
    stored = {found[0] for key in checkpoint.state if (found := re.search(r"\.layers\.\d+", key))}
    if len(stored) != layers:
        raise _misfit(checkpoint, f"it asks for {layers:,} layers, and there are {len(stored):,}")


def _checked_skeleton(build: Callable[[], Module], checkpoint: Checkpoint) -> Module:
    """Builds a module on the meta device, checks the shapes, and loads the tensors into it."""
    try:
        with torch.device("meta"), without_initialising():
            skeleton = build()
    except (RuntimeError, TypeError, ValueError, OverflowError) as error:
        raise _misfit(checkpoint, "it asks for sizes that no tensor can have") from error
    for key, tensor in skeleton.state_dict().items():
        if (stored := checkpoint.state.get(key, tensor).shape) != tensor.shape:
            raise _misfit(checkpoint, f"{key} should be {[*tensor.shape]}, and is {[*stored]}")
    load_strictly(skeleton, checkpoint)
    return skeleton


def own_probe(checkpoint: Checkpoint, device: torch.device) -> Probe:
    _, settings = _stored_config(checkpoint, ["Probe"], "probe")
    config = validate(ProbeConfig, settings, checkpoint.name)
    if config.activation not in ACTIVATIONS:
        raise IntegrityError(f"{checkpoint.name}: unknown activation {config.activation}")
    return _checked_skeleton(lambda: Probe(config), checkpoint).to(device)


class OwnBinding(Binding):
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        from cl33.models import designs  # It imports transformers, which takes seconds.

        name, settings = _stored_config(checkpoint, designs.STORED_DESIGNS, "language model")
        config = validate(LMConfig, _model_settings(checkpoint, settings), checkpoint.name)
        design = designs.STORED_DESIGNS[name]
        source = "config" if ARCHITECTURE in checkpoint.config else "tensors"
        if has_our_tensors(checkpoint):
            stored = checkpoint.without_wrapper().state
            state = {RENAMED.get(key, key): tensor for key, tensor in stored.items()}
            checkpoint = replace(checkpoint, state=state)
        _require_layers(checkpoint, config.layers + (design == "plain"))
        loaded = _checked_skeleton(lambda: designs.build(design, config), checkpoint)
        # A checkpoint does not store the rotary frequencies, so the skeleton still lacks them.
        with without_initialising():
            model = designs.build(design, config)
        model.load_state_dict(loaded.state_dict(), assign=True)
        model.network.eval().tie_weights()
        self._adopt(model, model, device, f"cl33's own {name}, by the checkpoint's {source}")
