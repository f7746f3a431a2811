"""The recorded results of the training controls. Training writes them, and reports show them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat

from cl33 import paths


class _Recorded(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Run(_Recorded):
    seed: int
    perplexity: PositiveFloat
    # The three cuts are made after training. A run has only those that apply to its design.
    scan_pinned_perplexity: float | None = None
    ops_off_perplexity: PositiveFloat | None = None
    mean_ablated_perplexity: PositiveFloat | None = None  # Bs is replaced by its mean.
    minutes: float


class Control(_Recorded):
    design: str
    parameters: int
    runs: list[Run]


class TrainingControls(_Recorded):
    format: Literal[1] = 1
    recipe_sha256: str
    training_text_sha256: str
    training_tokens: int  # Each run trains on so many.
    heldout_tokens: int
    torch: str
    device: str
    controls: dict[str, Control]


def recorded_controls() -> TrainingControls:
    return TrainingControls.model_validate_json(paths.CONTROLS_RESULTS.read_bytes())
