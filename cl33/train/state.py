"""Where a run keeps what it needs to resume."""

import hashlib
from pathlib import Path

from cl33.train.corpus import Corpus
from cl33.train.recipe import Recipe


def state_files(recipe: Recipe, corpus: Corpus, work: Path) -> tuple[Path, Path]:
    """The LM's and the probe's, named by all that they depend on, so a stale one is never used."""

    def named(kind: str, sections: set[str]) -> Path:
        inputs = corpus.digest() + recipe.model_dump_json(include=sections)
        return work / f"{kind}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.pt"

    work.mkdir(parents=True, exist_ok=True)
    return named("lm", {"seed", "model", "lm"}), named("probe", {"seed", "model", "lm", "probe"})
