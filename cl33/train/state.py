"""Names the files that let a killed run carry on."""

import hashlib
from pathlib import Path

from cl33.train.corpus import Corpus
from cl33.train.recipe import LMRecipe, Recipe

LM_SECTIONS = {"seed", "model", "lm"}


def state_file(kind: str, recipe: LMRecipe, corpus: Corpus, work: Path) -> Path:
    """The name holds a hash of all that the training depends on, so a stale file is never used."""
    sections = LM_SECTIONS | {"probe"} if kind == "probe" else LM_SECTIONS
    inputs = corpus.digest() + recipe.model_dump_json(include=sections)
    work.mkdir(parents=True, exist_ok=True)
    return work / f"{kind}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.pt"


def state_files(recipe: Recipe, corpus: Corpus, work: Path) -> tuple[Path, Path]:
    """Returns the language model's file and the probe's."""
    return state_file("lm", recipe, corpus, work), state_file("probe", recipe, corpus, work)
