"""The plain way: a whole pass for each condition, full logits, and stock PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from cl33.cuts import INNER_CUTS, NATIVE
from cl33.measure.edits import ops_off
from cl33.measure.protocol import OperatorModel
from cl33.runtime.subject import Subject


def nats(logits: Tensor, targets: Tensor) -> float:
    losses = F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none")
    return float(losses.double().sum())


def score(model: OperatorModel, ids: Tensor, cut: str) -> float:
    if cut in INNER_CUTS:
        logits = model.head(model.read(model.emit(ids[:, :-1]), cut))
    else:
        logits = model.forward(ids[:, :-1], None if cut == NATIVE else ops_off)
    return nats(logits, ids[:, 1:])


def decode(subject: Subject, ids: Tensor) -> tuple[float, int, int]:
    """Returns the summed loss, and the hits in the top 1 and the top 5."""
    probe, emit, *_ = subject.weights.probe
    logits = probe.head(probe.read(emit(ids).captured().flatten(0, 1)))
    hits = logits.topk(5).indices == ids.reshape(-1, 1)
    return nats(logits, ids), int(hits[:, 0].sum()), int(hits.sum())
