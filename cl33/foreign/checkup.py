"""Tries a checkpoint, its probe and its inner cuts on a few tokens, before any long pass."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch

from cl33.cuts import INNER_CUTS
from cl33.errors import AuditError, ScriptFault
from cl33.foreign.routes import StandIn
from cl33.foreign.weights import ForeignWeights
from cl33.models.weights import Weights

MODEL, PROBE = "Claim 1", "Claim 2"
# What a claim splits into, where only the script can run it.
PARTS = {
    MODEL: ("Claim 1's figures and causality, by its script", "the swap test"),
    PROBE: ("Claim 2's figures, by its script", "what the probe sees"),
}
SAMPLE_POSITIONS = 16


class Check(NamedTuple):
    what: str
    problem: AuditError | None


def check_up(weights: Weights, probe: bool, cuts: Iterable[str] = INNER_CUTS) -> list[Check]:
    """Returns one check for the model, one for each inner cut, and one for the probe if wanted."""

    def cut_short_row(cut: str) -> None:
        model = weights.binding.model
        ids = torch.arange(min(SAMPLE_POSITIONS, model.context), device=weights.device)
        with torch.no_grad():
            model.read(model.emit(ids[None] % model.vocab_size), cut)

    checks = _claim(weights, MODEL) + (_claim(weights, PROBE) if probe else [])
    return checks + [attempted(cut, partial(cut_short_row, cut)) for cut in cuts]


def _claim(weights: Weights, claim: str) -> list[Check]:
    decodes = claim == PROBE
    try:
        script = weights.ground_truth(decodes) if isinstance(weights, ForeignWeights) else None
        if not script:
            return [attempted(claim, lambda: weights.probe if decodes else weights.binding)]
        route = weights.route(script.stored, decodes)
        fault = script.known_problem(script.stored)
    except AuditError as error:
        return [Check(claim, error)]
    if not isinstance(route, StandIn):
        return [Check(claim, fault if isinstance(fault, ScriptFault) else None)]
    return [Check(PARTS[claim][0], fault), Check(PARTS[claim][1], route.problem)]


def attempted(what: str, attempt: Callable[[], object]) -> Check:
    try:
        attempt()
    except AuditError as error:
        return Check(what, error)
    return Check(what, None)


def check_lines(name: str, checks: list[Check], with_causes: bool = True) -> list[str]:
    """Says what will be measured and what will not. Checks that share a cause share a line."""
    groups: dict[str, list[str]] = {}
    for what, problem in checks:
        groups.setdefault(str(problem or "").removeprefix(f"{name}: "), []).append(what)
    return [
        f"{name}: will NOT measure {', '.join(parts)}" + f": {cause}" * with_causes
        if cause
        else f"{name}: will measure {', '.join(parts)}"
        for cause, parts in groups.items()
    ]
