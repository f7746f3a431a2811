"""Gets figures from the release's own scripts on a whole slice, and compares ours with them."""

from collections.abc import Callable
from typing import Any

from cl33.cuts import NATIVE, OPS_OFF
from cl33.errors import Unsupported
from cl33.foreign.routes import StandIn
from cl33.measure.decoding import Decoding
from cl33.measure.figure import Figure
from cl33.measure.scoring import Score

PERPLEXITIES = ("native_ppl", "ops_off_ppl", "ratio")


class Witness:
    """Runs the author's script for a subject's slice, if that is `wanted` or has been done."""

    def __init__(self, subject: Any, wanted: bool) -> None:
        self.subject, self.wanted = subject, wanted
        self.decodes = subject.slice.sources is not None

    def figure(self, name: str) -> Figure:
        """Returns native_ppl, ops_off_ppl, ratio, top1, top5, ce_bits, or a source's top-1."""
        weights, rows = self.subject.weights, self.subject.slice
        if not (script := hasattr(weights, "script") and weights.script(self.decodes)):
            raise Unsupported("the bundle has no script for this")
        if not (self.wanted or self._stands_in()):
            raise Unsupported("the author's scripts double the time; pass --witness to run them")
        run = script.checked_run(rows)
        return _named(name, run.score, run.decoding)

    def ours(self, name: str) -> Figure:
        """Returns our own figure of the same name."""
        if self._stands_in():
            raise Unsupported("our path is not proved, so we have no figure of our own to compare")
        return _named(name, self.subject.score, self.subject.decode)

    def _stands_in(self) -> bool:
        return isinstance(self.subject.weights.route(self.subject.slice, self.decodes), StandIn)

    def disagreement(self) -> Figure:
        """Returns the largest relative gap between our figures and the script's, beyond ties."""
        names = self.subject.slice.source_names if self.decodes else PERPLEXITIES
        pairs = [(self.figure(name), self.ours(name)) for name in names]
        gaps = (ours.distance(*theirs.span) / max(theirs, 1) for theirs, ours in pairs)
        return Figure(max(gaps, key=lambda gap: (gap != gap, gap)), "gap")


def _named(name: str, score: Callable[[str], Score], decode: Callable[[], Decoding]) -> Figure:
    if name == "ratio":
        return score(OPS_OFF).perplexity / score(NATIVE).perplexity
    if name in PERPLEXITIES:
        return score(name.removesuffix("_ppl")).perplexity
    if name not in ("top1", "top5", "ce_bits"):
        return decode().of_source(name).top1
    total: Figure = getattr(decode(), name)
    return total
