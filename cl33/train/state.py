"""Names the state files from which a killed run resumes."""

import hashlib
from pathlib import Path

from cl33.models.config import LMConfig
from cl33.train.corpus import Corpus
from cl33.train.recipe import LMRecipe, Recipe

LM_SECTIONS = {"seed", "model", "lm"}
STATE_LAYOUT = "2"  # Raise it when the tensors change their names or their order.


def state_file(kind: str, recipe: LMRecipe, corpus: Corpus, work: Path, variant: str = "") -> Path:
    """The name holds a hash of all that the training depends on, so a stale file is never used."""
    sections = LM_SECTIONS | {"probe"} if kind == "probe" else LM_SECTIONS
    inputs = corpus.digest() + _settings(recipe, sections) + variant + STATE_LAYOUT
    work.mkdir(parents=True, exist_ok=True)
    return work / f"{kind}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.pt"


def lm_state_file(recipe: Recipe, corpus: Corpus, work: Path, saving: str = "") -> Path:
    """`saving` says which intermediate checkpoints are kept, since a resumed run cannot add any."""
    design = "" if recipe.design == "whole" else recipe.design
    return state_file("lm", recipe, corpus, work, design + saving)


def origin(design: str, recipe: LMRecipe, corpus: Corpus) -> dict[str, object]:
    """Returns a checkpoint's record of its training. The hash does not depend on the seed."""
    used = {key for key in ("start", "chat") if getattr(recipe, key, None)}
    inputs = design + corpus.digest() + _settings(recipe, LM_SECTIONS - {"seed"} | used)
    digest = hashlib.sha256(inputs.encode()).hexdigest()
    return {"design": design, "seed": recipe.seed, "recipe_sha256": digest}


def _settings(recipe: LMRecipe, sections: set[str]) -> str:
    """Omits the later settings at their defaults, as stored checkpoints' hashes lack them."""
    defaults = {
        key
        for key in ("tape_reads", "centred")
        if getattr(recipe.model, key) == getattr(LMConfig(), key)
    }
    return recipe.model_dump_json(include=sections, exclude={"model": defaults})
