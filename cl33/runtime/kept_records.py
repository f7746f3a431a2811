"""Keeps a slice's records, so that the probe's controls share one run of the emitter."""

from collections.abc import Callable

import torch

from cl33.record import Record

# This holds the published ledger's sample of the held-out slice. Further rows are emitted again.
MAX_BYTES = 192 << 20


class KeptRecords:
    def __init__(self, emit: Callable[[list[int]], Record]) -> None:
        self.emit, self.room = emit, MAX_BYTES
        self.kept: dict[int, Record] = {}

    def __call__(self, rows: list[int]) -> Record:
        if all(row in self.kept for row in rows):
            return Record(*map(torch.stack, zip(*(self.kept[row] for row in rows), strict=True)))
        record = self.emit(rows)
        if (size := sum(stream.nbytes for stream in record)) <= self.room:
            self.room -= size
            for place, row in enumerate(rows):
                self.kept[row] = Record(*(stream[place].clone() for stream in record))
        return record
