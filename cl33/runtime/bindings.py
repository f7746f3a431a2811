"""Chooses how to run a checkpoint: with our own classes, an adapter, or its author's code."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from cl33.bundle.checkpoints import Checkpoint
from cl33.bundle.probe_scores import leaves
from cl33.errors import ADAPTER_HELP, AuditError, first_line
from cl33.foreign.adapter import AdapterBinding
from cl33.foreign.search import Refuted
from cl33.foreign.search.binder import FoundBinding
from cl33.foreign.search.switch import Switch
from cl33.foreign.witness.code import Code
from cl33.measure.protocol import BoundProbe, OperatorModel
from cl33.models.own import OwnBinding, has_our_tensors
from cl33.runtime.fallback import ScriptBinding
from cl33.runtime.testimony import JudgedScript

CONTEXT_KEYS = (
    *("context", "context_length", "max_seq_len", "max_position_embeddings", "block_size"),
    *("n_positions", "n_ctx", "max_len", "ctx", "seq_len"),
)


class Binding(Protocol):
    """A checkpoint behind the `OperatorModel` protocol. `evidence` tells the report how."""

    model: OperatorModel
    evidence: list[str]
    context_is_a_guess: bool

    @property
    def module(self) -> nn.Module:
        """The module that holds the model's parameters."""

    @property
    def switch(self) -> Switch | None: ...

    def probe(self, checkpoint: Checkpoint, script: JudgedScript | None) -> BoundProbe:
        """Loads a probe that cl33 did not train."""


class Unbound(AuditError):
    """Our path could not be found or proved. `refutation` is set if the script is at fault."""

    def __init__(self, name: str, error: Exception) -> None:
        kind = "" if isinstance(error, AuditError) else f"{type(error).__name__}: "
        cure = f"run cl33 doctor, or {ADAPTER_HELP}"
        super().__init__(f"{name}: cannot bind: {kind}{first_line(error)}; {cure}")
        self.refutation = (error.gap, str(error)) if isinstance(error, Refuted) else None


def context_of(config: dict[str, Any]) -> int:
    """Guesses the context length from a config. It is used only to cut new text into rows."""
    sizes = {path[-1]: value for path, value in leaves(config) if type(value) is int and value > 6}
    return next((sizes[key] for key in CONTEXT_KEYS if key in sizes), 1024)


def adapt(code: Code, path: Path, checkpoint: Checkpoint) -> Binding:
    return AdapterBinding(code, path, checkpoint, context_of(checkpoint.config))


def bind_without_a_script(code: Code, checkpoint: Checkpoint, findings: dict[str, Any]) -> Binding:
    if not code.sources and not code.withheld:
        if has_our_tensors(checkpoint):  # With code beside it, it might be a changed copy of ours.
            return OwnBinding(checkpoint, code.device)
        raise AuditError(
            f"{checkpoint.name}: not a checkpoint of cl33's own model, and no Python file is listed"
            f" beside it; add the model's code, or {ADAPTER_HELP}"
        )
    binding = FoundBinding(context_of(checkpoint.config), findings)
    try:
        binding.bind_without_a_script(code, checkpoint)
    except (AuditError, RuntimeError) as error:  # torch's own errors are RuntimeErrors.
        raise code.trust_error() if code.withheld else Unbound(checkpoint.name, error) from error
    return binding


def bind_by_script(
    script: JudgedScript,
    checkpoint: Checkpoint,
    adapted: Callable[[], Binding] | None,
    prove: Callable[[Binding], None],
    findings: dict[str, Any],
) -> Binding:
    """Returns the first binding that passes the proof, or else the script itself."""
    context, problem = context_of(checkpoint.config), None
    searches = (
        partial(FoundBinding(context, findings).bind_as_the_script_does, script, run)
        for run in script.fitting_runs()
    )
    for attempt in [adapted] if adapted else searches:
        try:
            prove(binding := attempt())
            return binding
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Whatever stops the search, the script can still be judged.
            problem = Unbound(checkpoint.name, error)
    return ScriptBinding(script, context, problem or Unbound(checkpoint.name, script.why_unusable))
