"""What a user may choose about a run. None of it changes a threshold."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    trust_code: bool = False
    adapter: Path | None = None
    wikitext: Path | None = None
    batch_rows: int | None = None
    resume: Path | None = None
    exhaustive: bool = False  # Whether the causality test tries every split.
    quick: bool = False  # Whether only a small sample of each slice's rows is scored.
