"""Binds a checkpoint to its own code with no adapter, and says on what evidence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cl33.binding.search import ADAPTER_HELP
from cl33.binding.search.construct import construct
from cl33.binding.search.model import ForeignModel, capture, putting
from cl33.binding.search.probe import bind_probe
from cl33.binding.search.readout import find_readout
from cl33.binding.search.runner import Runner, sample_ids
from cl33.binding.search.stage import Stage, Stages, find_stages
from cl33.binding.search.streams import Roles, Search, Stream
from cl33.binding.search.switch import Switch, find_switch
from cl33.bundle.checkpoints import Checkpoint
from cl33.bundle.probe_scores import leaves
from cl33.bundle.tree import File
from cl33.errors import AuditError, IntegrityError, first_line
from cl33.measure.protocol import Decoder, OperatorModel
from cl33.record import Record
from cl33.witness.code import Code

# Primes, so that rows and positions can be told from other axes; a second pair for a model that has
# one of the first among its own sizes.
TRACE_SIZES = ((7, 13), (11, 17))
CONTEXT_KEYS = (
    "context",
    "context_length",
    "max_seq_len",
    "max_position_embeddings",
    "block_size",
    "n_positions",
    "n_ctx",
    "max_len",
    "ctx",
    "seq_len",
)


def context_of(config: dict[str, Any]) -> int:
    """Only for cutting text into windows: a frozen slice is run at whatever length it has."""
    sizes = {path[-1]: value for path, value in leaves(config) if type(value) is int and value > 6}
    return next((sizes[key] for key in CONTEXT_KEYS if key in sizes), 1024)


class FoundBinding:
    context_is_a_guess = True

    def __init__(
        self, code: Code, file: File, checkpoint: Checkpoint, device: torch.device
    ) -> None:
        self.file = file
        try:
            runner, built = construct(code, file, checkpoint, device)
            search, roles = _search(runner)
            self.stages = find_stages(search, roles)
            self.switch = find_switch(runner)
            stage, agreement = _stage_that_the_switch_zeroes(self.switch, search, self.stages)
            readout = find_readout(search, roles)
        except (AuditError, RuntimeError) as error:  # torch's own errors are RuntimeErrors
            if code.withheld:
                raise code.trust_error() from error
            raise AuditError(
                f"{file.name}: cannot bind: {first_line(error)}; {ADAPTER_HELP}"
            ) from error
        self.bound = ForeignModel(runner, stage, readout, context_of(checkpoint.config))
        self.model: OperatorModel = self.bound
        self.module = runner.module
        handed_over = self.stages.handed_over.get(stage, "the last form that all uses share")
        self.evidence = [
            built,
            f"{stage} ({handed_over})",
            "Bs alone moves the scanned state; in the attention Bq moves only its own position,"
            " and Bk later ones",
            agreement,
            f"scan states: {readout.states.site if readout.states else 'not found'};"
            f" attention output: {readout.attended.site if readout.attended else 'not found'}",
        ]
        for node in filter(None, (readout.states, readout.attended, readout.rotors)):
            node.parents = []  # lets go of the trace

    def probe(
        self, file: File, checkpoint: Checkpoint
    ) -> tuple[Decoder, Callable[[Tensor], Record]]:
        try:
            probe, stage, evidence = bind_probe(
                self.bound, self.stages, (self.file, file), checkpoint
            )
        except IntegrityError:
            raise
        except AuditError as error:
            if self.bound.runner.code.withheld:
                raise self.bound.runner.code.trust_error() from error
            raise AuditError(f"{file.name}: cannot bind: {error}; {ADAPTER_HELP}") from error
        self.evidence.append(evidence)
        return probe, lambda ids: Record(*capture(self.bound.runner, ids, stage))


def _search(runner: Runner) -> tuple[Search, Roles]:
    problems = []
    for rows, time in TRACE_SIZES:
        try:
            search = Search(runner, sample_ids(rows, time, runner.vocab_size, runner.device))
            return search, search.roles()
        except AuditError as error:
            problems.append(error)
    raise problems[0]


def _stage_that_the_switch_zeroes(
    switch: Switch | None, search: Search, stages: Stages
) -> tuple[Stage, str]:
    """Holds our Bs against the one that the release's own switch zeroes."""
    if switch is None:
        return stages.default, "the model has no ops-off switch of its own"
    runner, ids = search.runner, search.trace.ids
    switched = switch.logits(ids)

    def is_zeroed(stream: Stream) -> bool:
        zeros = torch.zeros_like(capture(runner, ids, [stream])[0])
        logits = runner.hooked(ids, putting([stream], [zeros]))
        return logits is not None and torch.allclose(logits, switched, atol=1e-4)

    for stage in (stages.default, *stages.handed_over):
        if is_zeroed(stage.Bs):
            return stage, f"its own {switch.name} gives the same logits as zeroing this Bs"
    if not torch.allclose(switched, search.logits, atol=1e-4):
        for stream in filter(is_zeroed, stages.default[1:]):
            raise AuditError(
                f"ambiguous: {switch.name} zeroes {stream}, but {stages.default.Bs} moves the scan"
            )
    return stages.default, f"its own {switch.name} does NOT give the same logits as zeroing Bs"
