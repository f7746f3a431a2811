"""Names the files that let a killed run carry on."""

import hashlib
from pathlib import Path

from cl33.train.corpus import Corpus
from cl33.train.recipe import LMRecipe, Recipe

LM_SECTIONS = {"seed", "model", "lm"}


def state_file(kind: str, recipe: LMRecipe, corpus: Corpus, work: Path, variant: str = "") -> Path:
    """The name holds a hash of all that the training depends on, so a stale file is never used."""
    sections = LM_SECTIONS | {"probe"} if kind == "probe" else LM_SECTIONS
    inputs = corpus.digest() + recipe.model_dump_json(include=sections) + variant
    work.mkdir(parents=True, exist_ok=True)
    return work / f"{kind}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.pt"


def state_files(recipe: Recipe, corpus: Corpus, work: Path, saving: str = "") -> tuple[Path, Path]:
    """Returns the language model's file and the probe's. `saving` says what is kept on the way."""
    design = "" if recipe.design == "whole" else recipe.design
    lm = state_file("lm", recipe, corpus, work, design + saving)
    return lm, state_file("probe", recipe, corpus, work, design)


def origin(design: str, recipe: LMRecipe, corpus: Corpus) -> dict[str, object]:
    """What a checkpoint stores of its training. Runs that differ only by seed share the hash."""
    inputs = design + corpus.digest() + recipe.model_dump_json(include=LM_SECTIONS - {"seed"})
    digest = hashlib.sha256(inputs.encode()).hexdigest()
    return {"design": design, "seed": recipe.seed, "recipe_sha256": digest}
