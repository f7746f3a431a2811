"""The two routes to a release's figures: a model that is proved, or its script standing in."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from cl33.bundle.slices import Slice
from cl33.cuts import NATIVE, OPS_OFF
from cl33.errors import AuditError, ScriptFault, Unbound
from cl33.foreign.witness.run import Run
from cl33.foreign.witness.script import Script
from cl33.measure.decoding import Decoding
from cl33.measure.figure import Figure
from cl33.measure.scoring import Score
from cl33.models.binding import Route


@dataclass
class Proved(Route):
    """Our native pass has matched the script's, so the cuts are ours."""

    script: Script
    rows: Slice
    caution: str
    ops_off_gap: Figure | None = None  # Between the script's ops-off and our zeroing of Bs.
    is_mismatched: bool = False  # Whether that gap is too wide for the two to be the same cut.

    def score(self, cut: object, ours: Callable[[], Score]) -> Score:
        if cut in (NATIVE, OPS_OFF):
            self._require_a_sound_script()
            if self.is_authors_protocol and not self.is_mismatched:  # Its windows may overlap.
                return self.script.checked_run(self.rows).score(str(cut))
        is_disputed = cut == OPS_OFF and self.is_mismatched
        return replace(ours(), caution=self._scripts_ratio) if is_disputed else ours()

    def decode(self, cut: object, ours: Callable[[], Decoding]) -> Decoding:
        self._require_a_sound_script()
        return ours()

    def gap(self, ours: Callable[[], Figure]) -> Figure:
        return ours() if self.ops_off_gap is None else self.ops_off_gap

    @cached_property
    def is_authors_protocol(self) -> bool:  # type: ignore[override]
        return self.script.chose(self.rows)

    def _require_a_sound_script(self) -> None:
        if isinstance(self.script.known_problem(self.rows), ScriptFault):
            self.script.checked_run(self.rows)  # It keeps the output for the report, and raises.

    @cached_property
    def _scripts_ratio(self) -> str:
        theirs = "another figure"
        with suppress(AuditError):  # The check of its switch does not need this run.
            run = self.script.checked_run(self.rows)
            theirs = f"{run.score(OPS_OFF).perplexity / run.score(NATIVE).perplexity:,.4g}×"
        return f"this is with Bs zeroed; the script's ops-off is another cut, and gives {theirs}"


@dataclass
class StandIn(Route):
    """Our path is not proved, so only the script's own figures can be had."""

    script: Script
    rows: Slice
    problem: AuditError  # Why the proof failed.
    caution: str = "this is the script's own figure, as our path could not be proved"

    def require_record(self) -> None:
        raise self.problem

    def score(self, cut: object, ours: Callable[[], Score]) -> Score:
        if cut not in (NATIVE, OPS_OFF):
            raise self.problem
        return self._run().score(str(cut))

    def decode(self, cut: object, ours: Callable[[], Decoding]) -> Decoding:
        # What a probe reads from more than one position's record is no figure of Claim 2.
        if cut != NATIVE or self.rows.sources is None or self._mismatch is not None:
            raise self.problem
        return self._run().decoding()

    def gap(self, ours: Callable[[], Figure]) -> Figure:
        if self._mismatch is None:
            raise self.problem
        return self._mismatch

    @cached_property
    def is_authors_protocol(self) -> bool:  # type: ignore[override]
        return self.script.chose(self.rows)

    @property
    def _mismatch(self) -> Figure | None:
        return self.problem.mismatch if isinstance(self.problem, Unbound) else None

    def _run(self) -> Run:
        # A slice that does not fit the model is no fault of the script's.
        if not self.script.decodes and (sample := next(self.script.fitting_runs(), None)):
            self.rows.require_vocabulary(sample.vocab_size, self.script.files[0].name)
        return self.script.checked_run(self.rows)
