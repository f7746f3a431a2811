"""Locates the record in an author's model code, so that it can be read and edited by hooks.

The model is taken from the author's script, and one small forward pass is traced. The tensors found
in the trace are accepted only if our native and ops-off losses then equal the script's.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cl33.bundle.checkpoints import Checkpoint
from cl33.bundle.probe_scores import leaves
from cl33.bundle.tree import File
from cl33.errors import ADAPTER_HELP, AuditError, IntegrityError, first_line
from cl33.foreign.search import Ambiguous, Unbound
from cl33.foreign.search.construct import construct
from cl33.foreign.search.model import ForeignModel, capture, zeroed_logits
from cl33.foreign.search.probe import probe_from_file, probe_from_script
from cl33.foreign.search.readout import find_readout
from cl33.foreign.search.runner import Runner, sample_ids
from cl33.foreign.search.scripts import check_loading, imitations
from cl33.foreign.search.sites import Calls
from cl33.foreign.search.stage import Stage, Stages, find_stages, is_made_before_use
from cl33.foreign.search.streams import Roles, Search
from cl33.foreign.search.switch import find_switch
from cl33.foreign.witness.code import BOTTLENECK_SCRIPT, READOUT_SCRIPT, Code
from cl33.foreign.witness.following import stored_slice
from cl33.foreign.witness.truth import AGREEMENT, Truth, observe
from cl33.measure.edits import ops_off
from cl33.measure.protocol import Decoder, OperatorModel
from cl33.record import Record

# The (rows, positions) of the traced pass. They are primes, so that these two axes can be found by
# size. The second pair is for a model that has one of the first among its own dimensions.
TRACE_SIZES = ((7, 13), (11, 17))
CONTEXT_KEYS = (
    *("context", "context_length", "max_seq_len", "max_position_embeddings", "block_size"),
    *("n_positions", "n_ctx", "max_len", "ctx", "seq_len"),
)
LONGEST_TRIED = 1024


def context_of(config: dict[str, Any]) -> int:
    """Guesses the context length from a config. It is used only to cut new text into rows."""
    sizes = {path[-1]: value for path, value in leaves(config) if type(value) is int and value > 6}
    return next((sizes[key] for key in CONTEXT_KEYS if key in sizes), 1024)


class FoundBinding:
    """A foreign model bound by the search. `findings` holds partial results for `cl33 doctor`."""

    context_is_a_guess = True

    def __init__(
        self, code: Code, file: File, checkpoint: Checkpoint, device: torch.device
    ) -> None:
        self.code, self.file, self.context = code, file, context_of(checkpoint.config)
        self.findings: dict[str, Any] = {}
        try:
            if BOTTLENECK_SCRIPT in (*code.sources, *code.withheld):
                self._bind_as_the_script_does(device)
            else:
                self._bind_without_a_script(checkpoint, device)
        except (AuditError, RuntimeError) as error:  # torch's own errors are RuntimeErrors
            raise self._failure(file, error) from error
        self.model: OperatorModel = self.bound
        self.module = self.bound.runner.module
        self.switch = find_switch(self.bound.runner)

    def probe(
        self, file: File, checkpoint: Checkpoint
    ) -> tuple[Decoder, Callable[[Tensor], Record]]:
        probe: Decoder
        try:
            if READOUT_SCRIPT in (*self.code.sources, *self.code.withheld):
                files = [self.file, file]
                probe, stage, evidence = probe_from_script(self.bound, self.stages, files)
            else:
                probe, stage, evidence = probe_from_file(self.bound, self.stages, checkpoint)
        except IntegrityError:
            raise
        except (AuditError, RuntimeError) as error:
            raise self._failure(file, error) from error
        self.evidence.append(evidence)
        return probe, lambda ids: Record(*capture(self.bound.runner, ids, stage))

    def _failure(self, file: File, error: Exception) -> AuditError:
        if self.code.withheld:
            return self.code.trust_error()
        cure = f"run cl33 doctor, or {ADAPTER_HELP}"
        return Unbound(f"{file.name}: cannot bind: {first_line(error)}; {cure}", self.findings)

    def _bind_as_the_script_does(self, device: torch.device) -> None:
        truth, problems = observe(self.code, self.file), []
        for imitation in imitations(self.code, self.file, truth, device, self.findings):
            try:
                if isinstance(imitation, AuditError):
                    raise imitation
                runner, loading = imitation.runner, check_loading(imitation, truth)
                self.findings["skipped"] = loading
                off = [one for one in truth.conditions("ops_off_ppl") if one != imitation.condition]
                found = self._match_ops_off(runner, truth, off)
            except AuditError as error:
                problems.append(error)
                continue
            gaps = [
                truth.gap(self.bound.forward, [imitation.condition], device),
                truth.gap(partial(self.bound.forward, edit=ops_off), off, device),
            ]
            if max(gaps) > AGREEMENT:
                raise AuditError(f"our passes differ from the script's by {max(gaps):.2g} nats")
            self.evidence = [
                f"{runner.name}, as {BOTTLENECK_SCRIPT} loads it ({loading or 'no key skipped'})",
                f"called as the script calls it: {imitation.calls}",
                f"on {truth} our losses equal the script's, natively to {gaps[0]:.1g} and with"
                f" ops off to {gaps[1]:.1g} nats a token",
                *found,
            ]
            return
        # Mistaking the ops-off pass for the native one gives `Ambiguous`, so prefer other errors.
        raise min(problems, key=lambda problem: isinstance(problem, Ambiguous))

    def _match_ops_off(self, runner: Runner, truth: Truth, off: list[int]) -> list[str]:
        """Binds the first candidate record whose zeroed Bs gives the script's ops-off losses."""
        if not off:
            raise AuditError(f"{BOTTLENECK_SCRIPT} prints another perplexity than its losses give")

        def gap(*streams: Any) -> float:
            return truth.gap(lambda ids: zeroed_logits(runner, ids, streams), off, runner.device)

        first = None
        for search, roles, stages in self._choices(runner, unchecked=False):
            first = first or stages.default
            for stage in stages.in_order():
                if gap(stage.Bs) <= AGREEMENT:
                    return self._adopt(search, roles, stages, stage)
        assert first
        others = {"Bq": first[1:2], "Bk": first[2:], "all three streams": first}
        hint = next((name for name, some in others.items() if gap(*some) <= AGREEMENT), "")
        raise AuditError(
            f"the ops-off of {BOTTLENECK_SCRIPT} is not what zeroing Bs ({first.Bs}) gives: "
            + (f"it zeroes {hint}" if hint else f"they differ by {gap(first.Bs):.2g} nats a token")
        )

    def _bind_without_a_script(self, checkpoint: Checkpoint, device: torch.device) -> None:
        runner, built = construct(self.code, checkpoint, device)
        self.findings["module"] = runner.module
        search, roles, stages = next(self._choices(runner, unchecked=True))
        stage, agreement = stages.default, "the model has no ops-off switch of its own"
        if switch := find_switch(runner):
            ids = search.trace.ids
            switched = switch.logits(ids)

            def is_zeroed(*streams: Any) -> bool:
                return torch.allclose(zeroed_logits(runner, ids, streams), switched, atol=1e-4)

            same = next((one for one in stages.in_order() if is_zeroed(one.Bs)), None)
            if not (same or is_zeroed()) and (other := next(filter(is_zeroed, stage[1:]), None)):
                raise Ambiguous(f"{switch.name} zeroes {other}, but {stage.Bs} moves the scan")
            stage, verb = same or stage, "gives" if same else "does NOT give"
            agreement = f"its own {switch.name} {verb} the same logits as zeroing this Bs"
        self.evidence = [
            built,
            f"there is no {BOTTLENECK_SCRIPT}, so this binding had no second witness",
            agreement,
            *self._adopt(search, roles, stages, stage),
        ]

    def _choices(self, runner: Runner, unchecked: bool) -> Iterator[tuple[Search, Roles, Stages]]:
        """Yields candidates for (Bs, Bq, Bk), or raises if there are none.

        `unchecked` means that no script will confirm the choice, so it must be unambiguous.
        """
        rows = stored_slice(self.file.tree, ".npy")
        length = min(max(rows.ids.shape[1] - 1, 2) if rows else self.context, LONGEST_TRIED)
        counting = Calls()
        try:
            runner.watched(sample_ids(1, length, runner.vocab_size, runner.device), counting)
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
            problems.append(
                Ambiguous(
                    "no single choice of streams moves the scan, the queries and the"
                    f" keys. Candidates: {'; '.join(search.considered) or 'none'}"
                )
            )
        if None not in problems:
            raise next(filter(None, problems))

    def _adopt(self, search: Search, roles: Roles, stages: Stages, stage: Stage) -> list[str]:
        """Builds the model on the chosen tensors, and returns the evidence for the report."""
        readout, at_once = find_readout(search, roles), is_made_before_use(search.trace, stage)
        self.stages = stages
        self.bound = ForeignModel(search.runner, stage, at_once, readout, self.context)
        self.findings |= {"record": _describe(stages, stage), "candidates": [*search.considered]}
        parts = {"scan states": readout.states, "attention output": readout.attended}
        return [
            self.findings["record"],
            "; ".join(
                f"{name}: {' and '.join(map(str, sites)) or 'not found'}"
                for name, sites in parts.items()
            ),
        ]


def _describe(stages: Stages, stage: Stage) -> str:
    return f"{stage} ({stages.handed_over.get(stage, 'the last form that all uses share')})"
