"""The recorded results of the training controls: written by training, and shown in reports."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat

from cl33 import paths


class _Recorded(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Run(_Recorded):
    seed: int
    perplexity: PositiveFloat
    scan_pinned_perplexity: float | None = None  # the whole model's, pinned after training
    minutes: float


class Control(_Recorded):
    design: str
    parameters: int
    runs: list[Run]


class TrainingControls(_Recorded):
    format: Literal[1] = 1
    recipe_sha256: str
    training_text_sha256: str
    training_tokens: int  # of each run
    heldout_tokens: int
    torch: str
    device: str
    controls: dict[str, Control]


def recorded_controls() -> TrainingControls:
    return TrainingControls.model_validate_json(paths.CONTROLS_RESULTS.read_bytes())
