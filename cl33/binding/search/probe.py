"""A foreign probe's two layers as our own class, fed the record as its release captures it."""

from itertools import permutations, product

import torch
import torch.nn.functional as F
from torch import Tensor

from cl33.binding.search import activation
from cl33.binding.search.model import ForeignModel, capture
from cl33.binding.search.runner import sample_ids
from cl33.binding.search.scripts import probe_inputs
from cl33.binding.search.stage import Stage, Stages
from cl33.bundle.checkpoints import Checkpoint
from cl33.bundle.probe_scores import leaves
from cl33.bundle.tree import File
from cl33.errors import AuditError, IntegrityError
from cl33.model.config import ProbeConfig
from cl33.model.probe import ACTIVATIONS, Probe
from cl33.record import Record
from cl33.witness.code import READOUT_SCRIPT

SAMPLE_POSITIONS = 16
# Of the largest entry. The script may run the model on another device, or in half precision.
SAME_VALUES = 4e-3


def _layers(checkpoint: Checkpoint) -> list[Tensor]:
    """Weight, bias, weight, bias, as `nn.Linear` holds them. They are told apart by shape."""
    weights = [tensor.float() for tensor in checkpoint.state.values() if tensor.ndim == 2]
    biases = [tensor.float() for tensor in checkpoint.state.values() if tensor.ndim == 1]
    if (len(weights), len(biases), len(checkpoint.state)) == (2, 2, 4):
        for turned, (w1, w2), (b1, b2) in product(
            (False, True), permutations(weights), permutations(biases)
        ):
            w1, w2 = (w1.T, w2.T) if turned else (w1, w2)
            if len(w1) == len(b1) and w2.shape == (len(b2), len(b1)):
                return [w1, b1, w2, b2]
    shapes = ", ".join(f"{key} {tuple(value.shape)}" for key, value in checkpoint.state.items())
    raise AuditError(f"not an MLP of two biased layers ({shapes[:200]})")


def bind_probe(
    model: ForeignModel, stages: Stages, files: tuple[File, File], checkpoint: Checkpoint
) -> tuple[Probe, Stage, str]:
    """The probe, the stage of the record that it reads, and the evidence for both."""
    runner = model.runner
    w1, b1, w2, b2 = _layers(checkpoint)
    ids = sample_ids(1, SAMPLE_POSITIONS, min(model.vocab_size, 2**16), runner.device)
    if w1.shape[1] != (width := model.emit(ids).captured().shape[-1]):
        raise IntegrityError(
            f"{checkpoint.name}: takes {w1.shape[1]} inputs; the record has {width}"
        )
    names, told_by = activation.from_metadata(checkpoint), "the probe's metadata"
    try:
        fed, hidden = probe_inputs(runner.code, files, (w1, w2), ids)
    except AuditError as unseen:
        stage = model.stage
        if not stages.is_certain:
            forms = "; ".join(" or ".join(map(str, forms)) for forms in stages.forms)
            raise AuditError(f"ambiguous: {unseen}, and the probe could read: {forms}") from unseen
        if any(isinstance(value, Tensor) for _, value in leaves(checkpoint.metadata)):
            cause = "its file holds further tensors, perhaps to scale its input"
            raise AuditError(f"ambiguous: {unseen}, and {cause}") from unseen
        if not names:
            names, told_by = activation.from_source(runner.code), "the probe's source code"
        if len(names) != 1 or not names <= ACTIVATIONS.keys():
            listed = ", ".join(sorted(names)) or "none named"
            raise AuditError(f"ambiguous: {unseen}, and its activation is: {listed}") from unseen
        name = names.pop()
        evidence = f"the probe reads [Bs|Bq|Bk]; {name}, by {told_by} ({unseen})"
    else:
        stage, columns = _as_captured(model, stages, ids, fed.float())
        if not (seen := activation.from_behaviour(F.linear(fed.float(), w1, b1), hidden)):
            raise AuditError(f"{READOUT_SCRIPT} puts an unknown function between its layers")
        name, w1 = seen, w1[:, columns.argsort()]
        order = "as [Bs|Bq|Bk]" if columns.equal(torch.arange(width)) else "in an order of its own"
        evidence = f"{READOUT_SCRIPT} feeds the probe the record {order}, and applies {name}"
        if stage != model.stage:
            evidence += f"; it captures {stage}"

    config = ProbeConfig(record_width=width, hidden=len(b1), vocab_size=len(b2), activation=name)
    with torch.device("meta"):
        probe = Probe(config)
    state = {"hidden.weight": w1, "hidden.bias": b1, "output.weight": w2, "output.bias": b2}
    probe.load_state_dict(state, assign=True)
    return probe.requires_grad_(False).to(runner.device), stage, evidence


def _as_captured(
    model: ForeignModel, stages: Stages, ids: Tensor, fed: Tensor
) -> tuple[Stage, Tensor]:
    """The stage whose values the script fed, and which of its columns each input was."""
    from scipy.optimize import linear_sum_assignment

    streams = list({*model.stage, *(stream for forms in stages.forms for stream in forms)})
    values = dict(zip(streams, capture(model.runner, ids, streams), strict=True))
    for stage in (model.stage, *(Stage(*forms) for forms in product(*stages.forms))):
        ours = Record(*(values[stream] for stream in stage)).captured()[0, : len(fed)].cpu()
        theirs = fed[: len(ours)]
        nearest = linear_sum_assignment(torch.cdist(theirs.T, ours.T).nan_to_num(0, 0).numpy())[1]
        for columns in (torch.arange(ours.shape[1]), torch.from_numpy(nearest)):
            if (ours[:, columns] - theirs).abs().max() <= SAME_VALUES * theirs.abs().max():
                return stage, columns
    raise AuditError(f"{READOUT_SCRIPT} feeds the probe something other than the record alone")
