"""The sizes of a slice, a checkpoint and a probe, by the names that a ledger uses for them."""

from collections import Counter
from collections.abc import Callable

import torch

from cl33.bundle.slices import Slice
from cl33.errors import Unbound
from cl33.runtime.subject import Subject


def _rows_a_source(rows: Slice) -> list[int]:
    return list(Counter([] if rows.sources is None else rows.sources.tolist()).values()) or [0]


def _probe_shape(subject: Subject) -> tuple[int, int, int]:
    """Returns the inputs, hidden units and outputs. If it is unbound, its matrices tell."""
    try:
        probe = subject.probe
    except Unbound:
        tensors = subject.weights.probe_checkpoint.state.values()
        sizes = Counter(size for one in tensors if one.ndim == 2 for size in one.shape)
        outputs = subject.model.vocab_size
        if sizes.pop(outputs, 0) != 1 or sorted(sizes.values()) != [1, 2]:
            raise
        inputs, hidden = sorted(sizes, key=sizes.__getitem__)
        return inputs, hidden, outputs
    blank = torch.zeros(1, probe.record_width, device=subject.device)
    return probe.record_width, probe.read(blank).shape[-1], probe.vocab_size


SLICE: dict[str, Callable[[Slice], int]] = {
    "rows": lambda rows: len(rows.ids),
    "length": lambda rows: rows.ids.shape[1],
    "sources": lambda rows: len(rows.source_names),
    "smallest_source": lambda rows: min(_rows_a_source(rows)),
    "repeated_rows": Slice.repeated_rows,
}
CHECKPOINT: dict[str, Callable[[Subject], int]] = {
    "step": lambda subject: subject.checkpoint.step,
    "parameters": lambda subject: subject.checkpoint.parameters,
    "vocabulary": lambda subject: subject.model.vocab_size,
}
PROBE: dict[str, Callable[[Subject], int]] = {
    "inputs": lambda subject: _probe_shape(subject)[0],
    "hidden": lambda subject: _probe_shape(subject)[1],
    "outputs": lambda subject: _probe_shape(subject)[2],
}
