"""Extracts the model from the bottleneck script, with the calls that the script makes on it.

A first run of the script gave the losses to reproduce, but may have left its model ablated. So the
script is run again here, and stopped during its native pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from cl33.bundle.tree import File
from cl33.errors import AuditError, first_line
from cl33.foreign.search.runner import Runner
from cl33.foreign.search.scored import scored_calls
from cl33.foreign.witness.calls import CallRecorder
from cl33.foreign.witness.code import BOTTLENECK_SCRIPT, Code
from cl33.foreign.witness.following import Load, follow
from cl33.foreign.witness.truth import AGREEMENT, Truth


@dataclass
class Imitation:
    """The script's own model and calls, which reproduce one of its conditions."""

    runner: Runner
    condition: int
    calls: str
    loads: list[Load]


def imitations(
    code: Code, file: File, truth: Truth, device: torch.device, notes: dict[str, object]
) -> Iterator[Imitation | AuditError]:
    """Yields one result for each condition that could be the native one."""
    if not (conditions := truth.conditions("native_ppl")):
        yield AuditError(f"{BOTTLENECK_SCRIPT} prints another perplexity than its losses give")
    for condition in conditions[:3]:
        try:
            yield _imitate(code.reimported(), file, truth, condition, device, notes)
        except AuditError as error:
            yield error


def _imitate(
    code: Code,
    file: File,
    truth: Truth,
    condition: int,
    device: torch.device,
    notes: dict[str, object],
) -> Imitation:
    batch = next(iter(truth.losses))
    recorder = CallRecorder(truth.ids, batch, condition, str(code.folder))
    with recorder.recording():
        run = follow(code, BOTTLENECK_SCRIPT, [file], truth.sample, recorder, recorder.on_load)
    if not (recorder.stopped and recorder.steps):
        cause = run.failure or ("it differs from its first" if run.loads else "it loads no weights")
        raise AuditError(f"{BOTTLENECK_SCRIPT} could not be followed a second time ({cause})")
    modules = list(dict.fromkeys(recorder.modules))
    module = modules[0] if len(modules) == 1 else nn.ModuleList(modules)
    module.requires_grad_(False).to(device)
    ids = truth.ids[list(batch.rows), : batch.length].to(device)
    notes.setdefault("module", modules[0])
    causes = []
    for steps in recorder.programs():
        calls = "; ".join(map(str, steps[:12])) + "; …" * (len(steps) > 12)
        notes.setdefault("calls", list(map(str, steps)))
        try:
            with code.active():
                candidates = scored_calls(steps, ids, recorder.table)
            for call in candidates[:4]:
                runner = Runner(module, code, call.__call__, recorder.table.to(device))
                if (gap := truth.gap(runner.logits, [condition], device)) <= AGREEMENT:
                    return Imitation(runner, condition, calls, run.loads)
                causes.append(
                    f"they differ by {gap:.2g} nats a token. The model may be random, keep state"
                    " between calls or run in half precision"
                )
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the script's own code, which may fail in any way
            causes.append(first_line(error))
    cause = causes[-1] if causes else "they compute no loss"
    raise AuditError(
        f"repeating the calls of {BOTTLENECK_SCRIPT} does not give its losses: {cause}"
    )


def check_loading(imitation: Imitation, truth: Truth) -> str:
    """Lists the keys that `strict=False` skipped, and raises if a missing parameter is used."""
    runner, loads = imitation.runner, imitation.loads
    missing = {key: one for load in loads for key, one in load.missing_parameters.items()}
    for key, parameter in missing.items():
        # It stays NaN, so that it cannot give a figure on other text either.
        parameter.data = torch.full_like(parameter.data, torch.nan)
        if truth.gap(runner.logits, [imitation.condition], runner.device) > AGREEMENT:
            raise AuditError(f"the checkpoint has no {key}, a parameter that reaches the logits")
    listed = {
        "surplus keys": [key for load in loads for key in load.surplus],
        "missing buffers": [key for load in loads for key in load.missing_buffers],
        "missing parameters that are never used": list(missing),
    }
    return "; ".join(f"{kind}: {', '.join(keys)}" for kind, keys in listed.items() if keys)
