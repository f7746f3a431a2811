"""Turns a cut of the record into the edit that a model's `forward` takes."""

import hashlib
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from cl33.cuts import Cut, cut_named
from cl33.errors import AuditError, Unsupported
from cl33.oplm.record import Edit, Record


class Edits:
    """Builds a cut's edit for a batch. `emit` returns the record of any rows of the slice."""

    def __init__(self, emit: Callable[[list[int]], Record], rows: int) -> None:
        self.emit, self.rows = emit, rows

    @cached_property
    def mean(self) -> Record:
        """Each stream's mean over the whole slice, (blocks, 15)."""
        totals = [torch.zeros(())] * 3
        for row in range(self.rows):
            means = [stream.double().mean((0, 1)) for stream in self.emit([row])]
            totals = [total + mean for total, mean in zip(totals, means, strict=True)]
        return Record(*((total / self.rows).float() for total in totals))

    def of(self, name: str, rows: list[int]) -> Edit | None:
        """Returns None for a cut that leaves the record alone."""
        cut = cut_named(name)
        if cut.module:
            return None
        if cut.function:
            return partial(apply_function, cut)
        if cut.edit == "zero":
            return _replacing(cut.streams, lambda _, stream: torch.zeros_like(stream))
        if cut.edit == "scale":
            return _replacing(cut.streams, lambda _, stream: stream * cut.factor)
        if cut.edit == "mean":
            mean = self.mean._asdict()
            return _replacing(cut.streams, lambda key, stream: mean[key].expand_as(stream).clone())
        if cut.edit == "other":
            if self.rows < 2:
                raise Unsupported("the slice has no other row to take Bs from")
            donor = self.emit([(row + self.rows // 2) % self.rows for row in rows])._asdict()
            # A generated text may be shorter or longer than the donor, which is cut or repeated.
            length = donor["Bs"].shape[1]
            return _replacing(
                cut.streams, lambda key, own: donor[key][:, torch.arange(own.shape[1]) % length]
            )
        return None


def apply_function(cut: Cut, record: Record) -> Record:
    """Runs a user's function on a copy, so that it may write in place, and checks its result."""
    assert cut.function
    edited = cut.function(record.clone())
    is_record = isinstance(edited, tuple | list) and len(edited) == len(record)
    if not (is_record and all(isinstance(stream, Tensor) for stream in edited)):
        raise AuditError(f"{cut.label}: returned a {type(edited).__name__}, not a record")
    for name, before, after in zip(Record._fields, record, edited, strict=True):
        if after.shape != before.shape:
            shapes = f"from {[*before.shape]} to {[*after.shape]}"
            raise AuditError(f"{cut.label}: changes the shape of {name} {shapes}")
    return Record(*(after.to(before) for before, after in zip(record, edited, strict=True)))


def examine(cut: Cut, records: Iterable[Record]) -> str:
    """Refuses a user's cut that changes no record, and returns a hash of the cut for `--resume`.

    The hash covers the function's file and its first edited record. The record catches a change in
    a value or a helper that the function imports.
    """
    for record in records:
        edited = apply_function(cut, record)
        if not all(map(torch.equal, record, edited)):
            digest = hashlib.sha256(torch.cat(edited, -1).float().cpu().numpy().tobytes())
            with suppress(TypeError, OSError):  # A function that was typed in has no file.
                digest.update(Path(inspect.getfile(cut.function)).read_bytes())  # type: ignore[arg-type]
            return digest.hexdigest()
    raise AuditError(f"{cut.label}: changes nothing in the record of any row, so it is no cut")


def _replacing(streams: tuple[str, ...], replace: Callable[[str, Tensor], Tensor]) -> Edit:
    return lambda record: record._replace(
        **{name: replace(name, getattr(record, name)) for name in streams}
    )


def ops_off(record: Record) -> Record:
    return record._replace(Bs=torch.zeros_like(record.Bs))
