"""Per-row sums as they finish: in memory, and with `--resume` also on disk."""

import hashlib
import json
import zlib
from pathlib import Path

import numpy as np

from cl33.errors import AuditError, first_line
from cl33.measure.figure import Sums


class RowSums:
    """The per-row sums of one pass. On disk, each row is a line with a checksum.

    The file's name is a hash of `key`, which lists everything that the sums depend on. If the rows
    are a sample of a slice, `places` gives their indices in that slice.
    """

    def __init__(
        self, rows: int, folder: Path | None, key: dict[str, str], places: list[int] | None = None
    ) -> None:
        self.rows, self.places = rows, places or range(rows)
        self.done: dict[int, Sums] = {}
        self.digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        self.path = folder / f"{self.digest[:32]}.sums" if folder else None
        if self.path and self.path.is_file():
            row_at = {place: row for row, place in enumerate(self.places)}
            for line in self.path.read_bytes().split(b"\n"):
                check, _, body = line.partition(b" ")
                if check == self._check(body):
                    place, *values = json.loads(body)
                    if place in row_at:
                        self.done[row_at[place]] = np.array(values, np.float64)
        self.reused = len(self.done)
        self._total = sum(self.done.values(), np.zeros(()))

    @property
    def mean(self) -> Sums:
        """The mean of the rows that are done."""
        return self._total / len(self.done)

    def _check(self, body: bytes) -> bytes:
        return b"%08x" % zlib.crc32(self.digest.encode() + body)

    def missing(self) -> set[int]:
        return set(range(self.rows)) - self.done.keys()

    def add(self, rows: list[int], sums: Sums) -> None:
        fresh = dict(zip(rows, sums.reshape(len(rows), -1), strict=True))
        self._total = sum((fresh[row] for row in rows if row not in self.done), self._total)
        self.done.update(fresh)
        if self.path is None:
            return
        bodies = (
            json.dumps([self.places[row], *values.tolist()]).encode()
            for row, values in fresh.items()
        )
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:  # The newline comes first, to end a cut-off line.
                file.write(b"".join(b"\n" + self._check(body) + b" " + body for body in bodies))
        except OSError as error:
            raise AuditError(f"{self.path.parent}: cannot write: {first_line(error)}") from error

    def table(self) -> Sums:
        """Returns the sums of all rows, (rows, values)."""
        return np.stack([self.done[row] for row in range(self.rows)])
