"""Fits one small probe recipe to a trained emitter or to an untrained one, to compare the two."""

from contextlib import nullcontext

import numpy as np
import torch

from cl33.errors import Unsupported
from cl33.measure.decoding import Decoding, decode_rows
from cl33.measure.figure import Figure
from cl33.runtime.subject import Subject
from cl33.train.probe import train_probe
from cl33.train.recipe import ProbeTraining

# A release ships no training text, so half of its held-out rows stand in for it.
RECIPE = ProbeTraining(hidden=512, rank=128, rows=1, steps=300, positions=1024, negatives=1024)


def refitted_top1(subject: Subject, untrained: bool) -> Figure:
    """Fits on the slice's even rows, and decodes its odd ones."""
    ids = subject.cpu_ids.long()
    if len(ids) < 2:
        raise Unsupported("fitting a probe and testing it takes at least two rows")
    # Only `model.emit` is called here, so the untrained weights leave nothing in the cache.
    with subject.weights.untrained() if untrained else nullcontext():
        probe, _ = train_probe(subject, ids[::2], RECIPE, 0, None)
        with torch.no_grad():
            rows = ids[1::2].to(subject.device).split(1)
            sums = [decode_rows(probe, subject.model.emit(row), row) for row in rows]
    return Decoding(np.concatenate(sums), ids[1::2].numpy()).top1
