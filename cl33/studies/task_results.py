"""The recorded results of the toy tasks. `cl33 tasks` writes them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from cl33 import paths


class TaskRun(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    seed: int
    accuracy: dict[str, float]  # By a walk's length, by "pairs,gap", or by the most steps back.
    ratios: dict[str, float] = {}  # Navigation: perplexity under a cut, over intact.
    accuracy_when_cut: dict[str, float] = {}  # With a memory zeroed after training.
    minutes: float


class TaskModel(BaseModel):
    parameters: int
    runs: list[TaskRun]


class TaskResults(BaseModel):
    format: Literal[1] = 1
    recipe_sha256: str
    torch: str
    device: str
    navigation: dict[str, TaskModel] = {}
    recall: dict[str, TaskModel] = {}
    lookback: dict[str, TaskModel] = {}


def grid_control() -> dict[str, float]:
    """Returns the ratios of the §3.2 cuts on the first navigation model, which we ship."""
    recorded = TaskResults.model_validate_json(paths.TASK_RESULTS.read_bytes())
    return next(iter(recorded.navigation.values())).runs[0].ratios
