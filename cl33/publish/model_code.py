"""Joins our model's modules into the one file that a release ships, so there is no second copy."""

import re
from importlib.util import find_spec
from pathlib import Path

from cl33.cuts import INNER_CUTS

# Each module comes after those that it imports.
MODULES = ("algebra", "record", "models.memories", "models.lm", "models.probe")
WRAPPER = "publish.exported.modeling_cl33"
# These stand in for the few names that the modules take from the rest of cl33.
OPENING = f'''"""An operator-only language model and its probe. `cl33 export` wrote this file."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

INNER_CUTS = {INNER_CUTS}
Unsupported = ValueError
LMConfig = ProbeConfig = Any
'''


def model_code() -> str:
    algebra, *others = map(_without_our_imports, (*MODULES, WRAPPER))
    return "\n\n".join([OPENING, algebra, "algebra = SimpleNamespace(**globals())\n", *others])


def _without_our_imports(module: str) -> str:
    spec = find_spec(f"cl33.{module}")
    assert spec and spec.origin
    return re.sub(r"(?m)^from cl33\b(?:.*\([^)]*\)|.*)\n", "", Path(spec.origin).read_text("utf-8"))
