"""The checkpoint that a training goes on from, and how its vocabulary grows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cl33.bundle.checkpoints import ARCHITECTURE
from cl33.bundle.files import validate
from cl33.bundle.tree import File
from cl33.errors import AuditError
from cl33.models import designs
from cl33.models.config import LMConfig
from cl33.runtime.subject import Subject
from cl33.train.recipe import Recipe


def open_start(path: Path, recipe: Recipe) -> tuple[Subject, Recipe]:
    """Returns the checkpoint's subject, and the recipe with that model's settings and design."""
    start = Subject.open(File.loose(path))
    stored = start.checkpoint.config
    if not (design := designs.STORED_DESIGNS.get(str(stored.pop(ARCHITECTURE, "")))):
        raise AuditError(f"{path}: not a language model that cl33 train wrote")
    found: dict[str, Any] = dict(validate(LMConfig, stored, path)) | {"design": design}
    asked = {key: value for key, value in recipe.model if key in recipe.model.model_fields_set}
    asked |= recipe.model_dump(include={"design"}, exclude_unset=True)
    # Positions are rotary, so the context is the one setting that the weights do not fix.
    found["context"] = asked.get("context", found["context"])
    for key, value in asked.items():
        if value != found[key]:
            raise AuditError(f"{path}: has {key} = {found[key]}, and the recipe asks for {value}")
    if recipe.longest_context > found["context"]:
        cure = "shorten the recipe's phases, or raise its model.context"
        raise AuditError(f"{path}: has a context of only {found['context']:,}; {cure}")
    settings = {"design": found.pop("design"), "model": LMConfig(**found)}
    return start, recipe.model_copy(update=settings)


def load_grown(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Loads weights whose vocabulary may be smaller. New rows are drawn to be like the old ones."""
    for key, tensor in model.named_parameters():
        old = weights[key].cpu()
        if missing := len(tensor) - len(old):
            old = torch.cat([old, old.mean(0) + old.std(0) * torch.randn(missing, *old.shape[1:])])
        tensor.data.copy_(old)
