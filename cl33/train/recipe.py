"""The recipe file: what text to read, what to train on it, and how many rows to hold out."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, RootModel, model_validator

from cl33 import paths
from cl33.bundle.files import Section, read_toml, uncompressed, validate
from cl33.bundle.release import VOCABULARY
from cl33.errors import AuditError
from cl33.models.config import Design, LMConfig, Size
from cl33.text.finding import DOCUMENT_KINDS, TEXT_FILES

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]


class Source(Section):
    name: Annotated[str, Field(min_length=1)]
    folder: Path | None = None  # A folder or a file is relative to the recipe.
    file: Path | None = None
    dataset: str | None = None  # ORG/NAME[@REVISION] on the Hub.
    pypi: str | None = None
    debian: str | None = None
    files: str = TEXT_FILES
    reader: Literal["text", "wordnet", "metamath", "r-novels"] = "text"
    text_column: str | None = None
    subset: str | None = None
    split: str = "train"

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        origins = (self.folder, self.file, self.dataset, self.pypi, self.debian)
        if sum(origin is not None for origin in origins) != 1:
            raise ValueError("give exactly one of folder, file, dataset, pypi and debian")
        if not self.dataset and self.model_fields_set & {"subset", "split"}:
            raise ValueError("subset and split go with dataset")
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
    def each_step(self) -> list[Phase]:
        return [phase for phase in self.phases for _ in range(phase.steps)]

    @property
    def tokens(self) -> int:
        return sum(phase.steps * phase.rows * phase.context for phase in self.phases)


class ChatTraining(LMTraining):
    """A stage on conversations. The rows of its phases replay the text, against forgetting."""

    conversations: Size = 16  # in each step
    # If this names a source of "word: gloss" lines, the conversations are made from it by code.
    dictionary: str | None = None
    personas: Share = 0.0  # The share of those that pin a persona.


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
    tokenizer: str | None = None  # A Hub name, or a path relative to the recipe. Default: GPT-2's.
    model: LMConfig = LMConfig()
    lm: LMTraining

    @property
    def longest_context(self) -> int:
        return max(phase.context for phase in self.lm.phases)

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if len({source.name for source in self.sources}) < len(self.sources):
            raise ValueError("two sources have the same name")
        if self.longest_context > self.model.context:
            raise ValueError("a phase's context is longer than the model's")
        if self.model.vocab_size < VOCABULARY and not self.tokenizer:
            raise ValueError(f"model.vocab_size must hold GPT-2's {VOCABULARY:,} tokens")
        return self


class Recipe(LMRecipe):
    design: Design = "whole"
    start: Path | None = Field(None, alias="from")  # A checkpoint, relative to the recipe.
    added_tokens: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    chat: tuple[ChatTraining, ...] = ()  # These stages follow `lm`.
    probe: ProbeTraining
    slices: Slices = Slices()

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in (self.lm, *self.chat))

    @property
    def longest_context(self) -> int:
        return max(phase.context for stage in (self.lm, *self.chat) for phase in stage.phases)

    @model_validator(mode="after")
    def _stages_agree(self) -> Self:
        if self.start and self.tokenizer:
            raise ValueError("a model that goes on from a checkpoint keeps its tokenizer")
        for stage in self.chat:
            if stage.dictionary not in (None, *(source.name for source in self.sources)):
                raise ValueError(f"chat.dictionary: no source is named {stage.dictionary}")
            if stage.personas and not stage.dictionary:
                raise ValueError("chat.personas goes with chat.dictionary")
        return self


class ControlsRecipe(LMRecipe):
    """Every design gets the same text, steps and rates, with seeds counted from `seed`."""

    designs: Annotated[dict[str, Design], Field(min_length=1)]
    seeds: Size = 3
    heldout_rows: Size  # from each source


def read_recipe(
    path: Path, settings: Path | None = None, column: str | None = None, **changes: object
) -> Recipe:
    """`path` is a recipe or a corpus. For a corpus, the recipe is `settings` or one of ours.

    `changes` replace the recipe's own keys, unless they are None.
    """
    changes = {key: value for key, value in changes.items() if value is not None}
    source = _corpus_source(path)
    if settings and not source:
        raise AuditError(f"{path}: is a recipe itself; with --recipe, name a corpus here")
    ours = paths.RECIPES / ("further.toml" if "from" in changes else "small.toml")
    origin = (settings or ours) if source else path
    data = read_toml(origin, RootModel[dict[str, Any]]).root
    recipe = validate(Recipe, data | changes | ({"sources": [source]} if source else {}), origin)
    sources = [
        one.model_copy(update={"text_column": column or one.text_column}) for one in recipe.sources
    ]
    return recipe.model_copy(update={"sources": sources})


def _corpus_source(path: Path) -> dict[str, object] | None:
    """Returns the one source that a folder, a file of text or a Hub name stands for."""
    if path.is_dir():
        return {"name": "text", "folder": path.absolute()}
    if any(uncompressed(path).suffix.lower() in kind for kind in DOCUMENT_KINDS):
        return {"name": "text", "file": path.absolute()}
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", path.as_posix()) and path.suffix != ".toml"
    if is_name and not Path(path.parts[0]).exists():
        return {"name": "text", "dataset": path.as_posix()}
    return None
