"""The sizes of a slice, a checkpoint and a probe, by the names that a ledger uses for them."""

from collections import Counter
from collections.abc import Callable

import torch

from cl33.bundle.slices import Slice
from cl33.runtime.subject import Subject


def _rows_a_source(rows: Slice) -> list[int]:
    return list(Counter([] if rows.sources is None else rows.sources.tolist()).values()) or [0]


def _hidden(subject: Subject) -> int:
    blank = torch.zeros(1, subject.probe.record_width, device=subject.device)
    return subject.probe.read(blank).shape[-1]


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
    "inputs": lambda subject: subject.probe.record_width,
    "hidden": _hidden,
    "outputs": lambda subject: subject.probe.vocab_size,
}
