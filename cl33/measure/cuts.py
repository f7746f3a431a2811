"""The named ways of damaging a record. The inner cuts are the model's own business."""

import re
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from cl33.errors import AuditError, Unsupported
from cl33.record import INNER_CUTS, Edit, Record

NATIVE = "native"
ZEROED = {
    "ops_off": ("Bs",),
    "Bq_off": ("Bq",),
    "Bk_off": ("Bk",),
    "record_off": Record._fields,
}
STREAM_ALONE = {f"{stream}_alone": stream for stream in Record._fields}
SCALED = re.compile(r"Bs_times_(\d+(?:\.\d+)?)")
NAMES = (NATIVE, *ZEROED, *INNER_CUTS, "Bs_mean", "Bs_other", "Bs_times_0.5", *STREAM_ALONE)


class Edits:
    """Makes a cut's edit for some rows of a slice. `emit` gives the record of any of its rows."""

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

    def of(self, cut: str, rows: list[int]) -> Edit | None:
        """The edit also fits a record of the first of these rows, or of their first positions."""
        if cut == NATIVE or cut in INNER_CUTS:
            return None
        if cut in ZEROED:
            return _zeroing(ZEROED[cut])
        if cut == "Bs_mean":
            return self._averaging(("Bs",))
        if cut in STREAM_ALONE:
            return self._averaging(tuple(set(Record._fields) - {STREAM_ALONE[cut]}))
        if cut == "Bs_other":
            if self.rows < 2:
                raise Unsupported("the slice has no other row to take Bs from")
            donor = self.emit([(row + self.rows // 2) % self.rows for row in rows]).Bs
            return _replacing(("Bs",), lambda _, stream: donor[: len(stream), : stream.shape[1]])
        if scaled := SCALED.fullmatch(cut):
            return _replacing(("Bs",), lambda _, stream: stream * float(scaled[1]))
        raise AuditError(f"there is no cut named {cut}; there are {', '.join(NAMES)}")

    def _averaging(self, streams: tuple[str, ...]) -> Edit:
        mean = self.mean._asdict()
        return _replacing(streams, lambda name, stream: mean[name].expand_as(stream).clone())


def _replacing(streams: tuple[str, ...], replace: Callable[[str, Tensor], Tensor]) -> Edit:
    return lambda record: record._replace(
        **{name: replace(name, getattr(record, name)) for name in streams}
    )


def _zeroing(streams: tuple[str, ...]) -> Edit:
    return _replacing(streams, lambda _, stream: torch.zeros_like(stream))


ops_off = _zeroing(ZEROED["ops_off"])
