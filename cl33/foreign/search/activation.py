"""Names the activation of a probe that comes with no script, from its metadata or its code."""

import ast
import re

from cl33.bundle.checkpoints import Checkpoint, leaves
from cl33.foreign.witness.code import Code
from cl33.oplm.probe import ACTIVATIONS

_SPELLINGS = {name.replace("_", ""): name for name in ACTIVATIONS} | {
    "swish": "silu",
    "gelunew": "gelu_tanh",
    "gelupytorchtanh": "gelu_tanh",
    "relu2": "relu_squared",
}
_KEY = re.compile(r"(\w+_)?(act|activation|nonlinearity|nonlin)(_\w+)?", re.IGNORECASE)
_PROBE = re.compile("probe|invert|reverse", re.IGNORECASE)


def _known(spelling: str) -> str | None:
    return _SPELLINGS.get(re.sub(r"[\W_]", "", spelling.rpartition(".")[2].lower()))


def from_metadata(probe: Checkpoint) -> set[str]:
    named = (value for path, value in leaves(probe.metadata) if path and _KEY.fullmatch(path[-1]))
    return {_known(value) or value for value in named if isinstance(value, str)}


def from_source(code: Code) -> set[str]:
    """Finds the activations in any class, function or assignment that is named like a probe."""
    found = set()
    for scope in (node for syntax in code.syntax.values() for node in ast.walk(syntax)):
        names = [getattr(scope, "name", ""), *map(ast.unparse, getattr(scope, "targets", []))]
        if not any(_PROBE.search(name or "") for name in names):
            continue
        for call in (node for node in ast.walk(scope) if isinstance(node, ast.Call)):
            if (name := _known(ast.unparse(call.func))) and name != "identity":
                approximate = name == "gelu" and "'tanh'" in ast.unparse(call)
                found.add("gelu_tanh" if approximate else name)
    return found
