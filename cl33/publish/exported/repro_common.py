"""Loads the model for the two scripts, and holds their figures against the stated ones."""

import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

HERE = Path(__file__).parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The model's files import each other relatively, so this module stands in for their package.
__path__ = [str(HERE)]


def load_model(path: str) -> Any:
    code, state = import_module(f"{__name__}.modeling_cl33"), load_file(path)
    model = code.OperatorForCausalLM(code.OperatorConfig.from_json_file(HERE / "config.json"))
    if model.config.tied:
        state["lm_head.weight"] = state["emitter.backbone.embed_tokens.weight"]
    model.load_state_dict(state)
    return model.eval().requires_grad_(False).to(DEVICE)


def check(slice_path: str, figures: dict[str, tuple[float, float]]) -> None:
    """Exits non-zero unless each figure, given as (lowest, highest), can be the stated one."""
    digest = hashlib.sha256(Path(slice_path).read_bytes()).hexdigest()
    stated = json.loads((HERE / "stated.json").read_bytes()).get(digest, {})
    missed = []
    for name, (low, high, text) in stated.items():
        least, most = figures[name]
        if not (low <= most and least <= high):
            missed.append(f"{name} is stated as {text}")
    if missed:
        sys.exit(f"MISMATCH: {'; '.join(missed)}")
    print("All match the model card." if stated else "The model card states nothing for this file.")
