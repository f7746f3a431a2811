"""The recipe file: what text to read, what to train on it, and what to freeze."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from cl33 import paths
from cl33.bundle.files import Section, read_toml
from cl33.bundle.tokenizer import VOCABULARY
from cl33.model.config import Design, LMConfig, Size

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]


class Source(Section):
    name: Annotated[str, Field(min_length=1)]
    folder: Path | None = None  # It is relative to the recipe.
    pypi: str | None = None
    debian: str | None = None
    files: str = "**/*.txt"
    reader: Literal["text", "wordnet", "metamath", "r-novels"] = "text"

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.folder, self.pypi, self.debian)) != 1:
            raise ValueError("give exactly one of folder, pypi and debian")
        if not self.files or Path(self.files).is_absolute():
            raise ValueError("files is a pattern inside the folder or package, such as **/*.txt")
        return self


class Phase(Section):
    steps: Size
    rows: Size
    context: Size
    negatives: Size = 2048


class Optimiser(Section):
    matrix_rate: Rate = 0.01
    embedding_rate: Rate = 0.01
    vector_rate: Rate = 0.003
    weight_decay: Share = 0.02
    warmup: Share = 0.02
    decay: Share = 0.6


class LMTraining(Optimiser):
    phases: Annotated[list[Phase], Field(min_length=1)]

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    @property
    def tokens(self) -> int:
        return sum(phase.steps * phase.rows * phase.context for phase in self.phases)


class ProbeTraining(Optimiser):
    hidden: Size = 1024
    rank: Size | None = 128
    rows: Size  # Each is as long as the model's context. Their records are held in memory.
    steps: Size
    positions: Size = 2048
    negatives: Size = 2048


class Slices(Section):
    """The rows to take from each source. By default there are 12 and 48 in all."""

    frozen: Size | None = None
    heldout: Size | None = None


class LMRecipe(Section):
    format: Literal[1] = 1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    sources: Annotated[list[Source], Field(min_length=1)]
    model: LMConfig = LMConfig()
    lm: LMTraining

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if len({source.name for source in self.sources}) < len(self.sources):
            raise ValueError("two sources have the same name")
        if any(phase.context > self.model.context for phase in self.lm.phases):
            raise ValueError("a phase's context is longer than the model's")
        if self.model.vocab_size < VOCABULARY:
            raise ValueError(f"model.vocab_size must hold GPT-2's {VOCABULARY:,} tokens")
        return self


class Recipe(LMRecipe):
    probe: ProbeTraining
    slices: Slices = Slices()


class ControlsRecipe(LMRecipe):
    """Every design gets the same text, steps and rates, with seeds counted from `seed`."""

    designs: Annotated[dict[str, Design], Field(min_length=1)]
    seeds: Size = 3
    heldout_rows: Size  # from each source


def read_recipe(path: Path) -> Recipe:
    """A folder of text stands for the small recipe, with that folder as its one source."""
    if not path.is_dir():
        return read_toml(path, Recipe)
    sources = [Source(name="text", folder=path.absolute())]
    return read_toml(paths.RECIPES / "small.toml", Recipe).model_copy(update={"sources": sources})
