"""The toy tasks' two files: their recipe, and the results that `cl33 tasks` records."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cl33 import paths
from cl33.bundle.files import Section
from cl33.models.config import Design, Size
from cl33.train.recipe import Optimiser

KEYS = 16  # The recall task has this many.

Sizes = Annotated[list[Size], Field(min_length=1)]


class Variant(BaseModel, extra="allow"):
    """A design. Any other key changes a setting of the task's model."""

    design: Design = "whole"


class Task(Optimiser):
    steps: Size
    rows: Size
    test_rows: Size
    model: dict[str, Any]
    models: Annotated[dict[str, Variant], Field(min_length=1)]


class Navigation(Task):
    moves: Size
    test_moves: Sizes


class Recall(Task):
    pairs: list[Annotated[Size, Field(le=KEYS)]]
    gaps: Sizes
    test_gaps: Sizes


class Lookback(Task):
    steps_back: Size


AnyTask = Navigation | Recall | Lookback


class TaskRecipe(Section):
    format: Literal[1] = 1
    seeds: Size = 3
    navigation: Navigation | None = None
    recall: Recall | None = None
    lookback: Lookback | None = None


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
