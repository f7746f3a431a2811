"""Judges a run of a script: did it end, score every position, and print what it computed?"""

import math
import re
from functools import lru_cache

import numpy as np

from cl33.cuts import NATIVE, OPS_OFF
from cl33.errors import AuditError, ScriptFault
from cl33.foreign.witness.run import QUOTED, Run, labelled, numbers, shows, shows_loss


def problem_of(run: Run) -> AuditError | None:
    """A `ScriptFault` is the script's own. Any other error says that we could not tell."""
    ending, is_whole = run.ending, bool(run.scored.any() and run.scored[run.due].all())
    misprint = _misprint(run) if is_whole else ""
    # A script may end by judging its figures, which is its right once it has printed them.
    if ending.cause and not (ending.is_verdict and is_whole and not misprint):
        kind = AuditError if ending.is_of_this_machine else ScriptFault
        return kind(f"{run.script} crashes: {ending.cause}")
    if not run.scored.any() or (not is_whole and run.saw_other_text):
        what = "ranks a probe's logits" if run.decodes else "computes two sets of losses"
        return AuditError(f"{run.script}: we did not see how it {what} for the slice's ids")
    if not is_whole:
        counts = f"{int(run.scored.sum()):,} of the {int(run.due.sum()):,} positions"
        return ScriptFault(f"{run.script} skips rows or parts of them: it scores {counts}")
    if not all(one[run.scored].isfinite().all() for one in run.conditions[:2]):
        missing = "".join(f"; the checkpoint has no {key}" for key in ending.missing[:1])
        return AuditError(f"{run.script} computes losses that are not finite{missing}")
    # A script that prints no figure at all has not printed a wrong one.
    if misprint and re.search(r"\d\.\d|\d%|\d[x×]", run.output):
        return ScriptFault(f"{run.script} prints another figure than its tensors give: {misprint}")
    return None


@lru_cache(maxsize=8)  # Each figure that is read off a run asks again.
def _misprint(run: Run) -> str:
    """Returns the first figure that the output should show and does not."""
    if run.decodes:
        return _misprinted_rate(run)
    found = {cut: run.score(cut).perplexity for cut in (NATIVE, OPS_OFF)}
    for cut, figure in found.items():
        if not shows_loss(run.output, math.log(figure)):
            return f"its {cut} perplexity is {figure:,.6g}"
    ratio, printed = found[OPS_OFF] / found[NATIVE], labelled(run.output, "ratio")
    is_shown = not numbers(printed) or shows(run.output, ratio, margin=0.5 * (ratio < 1.5))
    return "" if is_shown else f"its ratio is {ratio:,.6g}"


def _misprinted_rate(run: Run) -> str:
    decoding, lines = run.decoding(), run.output.lower().splitlines()
    names = np.unique(run.sources).tolist() if run.sources is not None else []
    rates: dict[str, list[float]] = {
        name: [decoding.of_source(name).top1] for name in names if name in run.output
    }
    other = "|".join([QUOTED, *(re.escape(name.lower()) for name in names)])
    totals = (one for one in lines if re.search(r"top.?1\D*\d\.\d", one))
    if not rates or any(not re.search(other, one) for one in totals):
        mean = np.mean([decoding.of_source(name).top1 for name in names] or decoding.top1)
        rates["all sources"] = [decoding.top1, float(mean)]
    margin = decoding.top1.span[1] - decoding.top1.span[0]
    for name, readings in rates.items():
        forms = [(scale * one, scale * margin) for one in readings for scale in (1, 100)]
        if not any(shows(run.output, *form) for form in forms):
            return f"its top-1 on {name} is {readings[0]:.4f}"
    return ""
