"""Locates the record in an author's model code, so that it can be read and edited by hooks.

The model is taken from the author's script, and one small forward pass is traced. The tensors found
in the trace are accepted only if our losses then equal the script's on a sample.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import torch

from cl33.bundle.checkpoints import Checkpoint
from cl33.cuts import OPS_OFF
from cl33.errors import AuditError
from cl33.foreign.search import Ambiguous
from cl33.foreign.search.construct import Switch, construct, find_switch
from cl33.foreign.search.model import ForeignModel, zeroed_logits
from cl33.foreign.search.probe import probe_from_file, probe_from_script
from cl33.foreign.search.readout import find_readout
from cl33.foreign.search.runner import Runner, sample_ids
from cl33.foreign.search.scripts import gap_to, imitate
from cl33.foreign.search.sites import Calls
from cl33.foreign.search.stage import Stage, Stages, find_stages, is_made_before_use
from cl33.foreign.search.streams import Roles, Search
from cl33.foreign.witness.code import BOTTLENECK_SCRIPT, Code
from cl33.foreign.witness.run import AGREEMENT, Run
from cl33.foreign.witness.script import Script
from cl33.measure.protocol import BoundProbe
from cl33.models.binding import Binding

# The (rows, positions) of the traced pass. They are primes, so that these two axes can be found by
# size. The second pair is for a model that has one of the first among its own dimensions.
TRACE_SIZES = ((7, 13), (11, 17))
LONGEST_TRIED = 1024


class FoundBinding(Binding):
    """A foreign model bound by the search. `findings` gets partial results, for `cl33 doctor`."""

    context_is_a_guess = True
    switch: Switch | None = None
    other_cut = ""  # What the script's ops-off does, if we can tell and it is not zeroing Bs.

    def __init__(self, context: int, findings: dict[str, Any]) -> None:
        self.context, self.findings = context, findings
        self.length = min(context, LONGEST_TRIED)

    def probe(self, checkpoint: Checkpoint, script: Script | None) -> BoundProbe:
        if script:
            return probe_from_script(self.bound, self.stages, script)
        return probe_from_file(self.bound, self.stages, checkpoint)

    def bind_as_the_script_does(self, script: Script, run: Run) -> Self:
        """Binds the first candidate record whose zeroed Bs gives the script's ops-off losses.

        If there is none, the script's ops-off is another cut, and the record is bound without it.
        """
        runner, self.length = imitate(script, run, self.findings), script.stored.ids.shape[1] - 1

        def gap(*streams: Any) -> float:
            return gap_to(run, OPS_OFF, partial(zeroed_logits, runner, streams), runner.device)

        skipped = {"surplus keys": run.ending.surplus, "missing keys": run.ending.missing}
        loading = "; ".join(f"{kind}: {', '.join(keys)}" for kind, keys in skipped.items() if keys)
        self.findings["skipped"] = loading
        self.evidence = [
            f"{runner.name}, as {script.name} loads it ({loading or 'no key skipped'})",
            f"called as the script calls it: {'; '.join(self.findings['calls'][:12])}",
        ]
        for search, roles, stages in self._choices(runner, unchecked=False):
            for stage in stages.in_order():
                if gap(stage.Bs) <= AGREEMENT:
                    return self._use(search, roles, stages, stage)
        # The script is contradicted only by a record that could be found without its help.
        search, roles, stages = next(self._choices(runner, unchecked=True))
        stage = stages.default
        others = {"Bq": stage[1:2], "Bk": stage[2:], "all three streams": stage, "nothing": ()}
        hint = next((name for name, some in others.items() if gap(*some) <= AGREEMENT), "")
        self.other_cut = f": it zeroes {hint}" * bool(hint)
        return self._use(search, roles, stages, stage)

    def bind_without_a_script(self, code: Code, checkpoint: Checkpoint) -> None:
        runner, built = construct(code, checkpoint, code.device)
        self.findings["module"], self.switch = runner.module, find_switch(runner)
        search, roles, stages = next(self._choices(runner, unchecked=True))
        stage, agreement = stages.default, "the model has no ops-off switch of its own"
        if switch := self.switch:
            ids = search.trace.ids
            switched = switch.logits(ids)

            def is_zeroed(*streams: Any) -> bool:
                return torch.allclose(zeroed_logits(runner, streams, ids), switched, atol=1e-4)

            same = next((one for one in stages.in_order() if is_zeroed(one.Bs)), None)
            if not (same or is_zeroed()) and (other := next(filter(is_zeroed, stage[1:]), None)):
                raise Ambiguous(f"{switch.name} zeroes {other}, but {stage.Bs} moves the scan")
            stage, verb = same or stage, "gives" if same else "does NOT give"
            agreement = f"its own {switch.name} {verb} the same logits as zeroing this Bs"
        unproved = f"there is no {BOTTLENECK_SCRIPT}, so no script confirms this binding"
        self.evidence = [built, unproved, agreement]
        self._use(search, roles, stages, stage)

    def _choices(self, runner: Runner, unchecked: bool) -> Iterator[tuple[Search, Roles, Stages]]:
        """Yields candidates for (Bs, Bq, Bk), or raises if there are none.

        `unchecked` means that no script will confirm the choice, so it must be unambiguous.
        """
        counting = Calls()
        try:
            runner.watched(sample_ids(1, self.length, runner.vocab_size, runner.device), counting)
        except AuditError:  # The row is too long for the model. Scoring will report that.
            counting.counts.clear()
        problems: list[AuditError | None] = []
        for size in TRACE_SIZES:
            try:
                ids = sample_ids(*size, runner.vocab_size, runner.device)
                search = Search(runner, ids, counting.counts)
            except AuditError as error:
                problems.append(error)
                continue
            for roles in search.choices(unchecked):
                problems.append(None)
                stages = find_stages(search, roles)
                self.findings.setdefault("record", _describe(stages, stages.default))
                yield search, roles, stages
            self.findings.setdefault("candidates", list(search.considered))
            tried = f"Candidates: {'; '.join(search.considered) or 'none'}"
            problems.append(Ambiguous(f"no streams move just the scan, queries and keys. {tried}"))
        if None not in problems:
            raise next(filter(None, problems))

    def _use(self, search: Search, roles: Roles, stages: Stages, stage: Stage) -> Self:
        """Builds the model on the chosen tensors, and adds them to the evidence."""
        readout, at_once = find_readout(search, roles), is_made_before_use(search.trace, stage)
        self.stages = stages
        self.bound = ForeignModel(search.runner, stage, at_once, readout, self.context)
        self.model = self.bound
        self.module = search.runner.module
        self.findings |= {"record": _describe(stages, stage), "candidates": [*search.considered]}
        self.evidence.append(self.findings["record"])
        for part, sites in (("scan states", readout.states), ("attention", readout.attended)):
            self.evidence.append(f"{part}: {' and '.join(map(str, sites)) or 'not found'}")
        return self


def _describe(stages: Stages, stage: Stage) -> str:
    return f"{stage} ({stages.handed_over.get(stage, 'the last form that all uses share')})"
