"""Writes a draft adapter from the partial results of a failed search."""

import dataclasses
import inspect
import re
from typing import Any

from torch import nn

TEMPLATE = '''"""An adapter, filled in as far as cl33's search got. Check it, and settle each TODO.

Use it with `--adapter FILE`. docs/adapters.md explains each part.
"""

from unittest.mock import patch

{imports}

{notes}


class Adapter:
    def __init__(self, lm):
        self.lm = lm

    def logits(self, ids):
        """Calls the model as its own script does, and returns (rows, time, vocabulary)."""
{call}
        return next(part for part in parts(output) if getattr(part, "ndim", 0) == 3)

    def forward(self, ids, edit):
        """Passes Bs, Bq and Bk, each (rows, time, blocks, 15), through `edit` on the way."""
        {emitter_note}
        emit = getattr(self.lm, {emitter!r})
        with patch.object(self.lm, {emitter!r}, lambda *a, **k: edit(*emit(*a, **k))):
            return self.logits(ids)


def parts(output):
    if isinstance(output, dict):
        return output.values()
    return output if isinstance(output, tuple | list) else [getattr(output, "logits", output)]


def load_model(state, config):
{build}
    lm.load_state_dict(state{lenient})
    return Adapter(lm)


def load_probe(state, metadata):
    """Returns a function from [Bs|Bq|Bk], (positions, width), to logits."""
{probe}
    raise NotImplementedError("TODO: build the probe as its script does")
'''


def draft_adapter(findings: dict[str, Any], cause: str, probe_shapes: dict[str, str]) -> str:
    """`findings` comes from the search, and may be empty."""
    module: nn.Module | None = findings.get("module")
    name = type(module).__name__
    imports, build = _building(module)
    calls, record = findings.get("calls", []), findings.get("record", "")
    notes = [f"The search stopped here: {cause}"]
    notes += [f"The script calls: {call}" for call in calls[:12]]
    notes += [f"The record may be: {record}"] if record else []
    notes += [f"Candidate stream: {one}" for one in findings.get("candidates", [])]
    method = re.search(rf"\({name}\.(?!forward)(\w+) returns them together", record)
    return TEMPLATE.format(
        imports="\n".join(imports),
        notes=_comments(notes),
        call=_calling(name, calls),
        emitter=method[1] if method else "TODO",
        emitter_note="# TODO: check that it returns the three in this order and shape."
        if method
        else "# TODO: name the method that returns the three, or write the pass out here.",
        build=build,
        lenient=", strict=False" if findings.get("skipped") else "",
        probe=_comments([f"{key}: {shape}" for key, shape in probe_shapes.items()], "    "),
    )


def _comments(lines: list[str], indent: str = "") -> str:
    return "\n".join(f"{indent}# {' '.join(line.split())}" for line in lines)


def _building(module: nn.Module | None) -> tuple[list[str], str]:
    """Returns the imports, and the lines that build the model from its config."""
    if module is None:
        return [], "    lm = None  # TODO: import the model's class, and build it from config."
    kinds: list[type] = [type(module)]
    arguments = "**config"
    first = next(iter(inspect.signature(type(module)).parameters), "")
    settings = vars(module).get(first)
    if dataclasses.is_dataclass(settings):
        kinds.append(type(settings))
        name = type(settings).__name__
        known = f"{{key: config[key] for key in {name}.__dataclass_fields__ if key in config}}"
        arguments = f"{name}(**{known})"
    imports = [f"from {kind.__module__} import {kind.__name__}" for kind in kinds]
    note = "    # TODO: check this against the way in which the script builds it.\n"
    return imports, f"{note}    lm = {type(module).__name__}({arguments})"


def _calling(name: str, calls: list[str]) -> str:
    """The script's first call is used if its arguments are ids, targets and plain values."""
    found = re.fullmatch(rf"{name}((?:\.\w+)?\([\w=,.' -]*\))", calls[0]) if calls else None
    if not found or re.search(r"\b(time|rows|positions)\b(?!=)", found[1]):
        return "        output = self.lm(ids)  # TODO: make the calls that are listed above."
    targets = "        targets = ids.roll(-1, 1)\n" if "targets" in found[1] else ""
    return f"{targets}        output = self.lm{found[1]}"
