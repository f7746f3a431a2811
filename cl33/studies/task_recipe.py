"""The recipe of the toy tasks."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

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
