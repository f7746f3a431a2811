"""Runs a measurement over a slice in batches, with a progress bar, a cache and `--resume`."""

import hashlib
import json
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

import cl33
from cl33.bundle.slices import Slice
from cl33.cuts import NATIVE, OPS_OFF, UNNAMED, public_name
from cl33.errors import AuditError, first_line
from cl33.measure.backend import fastest_products
from cl33.measure.decoding import DECODING
from cl33.measure.devices import device_name, precision, use_true_fp32
from cl33.measure.figure import Sums
from cl33.memo import Memo, is_caching
from cl33.models.weights import Weights
from cl33.progress import progress

T = TypeVar("T")
# In these passes a row's result does not depend on the rest of the slice.
_ROW_BY_ROW = (NATIVE, OPS_OFF, DECODING + NATIVE)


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


class Passes:
    """The cached results of one checkpoint on one device. A pass is one sweep over a slice."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._results = Memo()
        self.planned: dict[str, set[str]] = {}  # The cuts that will be asked for, by slice name.
        self.resumed: dict[str, list[int]] = {}  # The rows that came from --resume, by pass.
        self.notes = weights.notes
        self.cut_hashes: dict[tuple[Slice, str], str] = {}  # What `examine` gave for users' cuts.
        self._batch_sizes: dict[int, int] = {}  # By the length of a row.

    @property
    def results(self) -> Memo:
        return self._results if is_caching() else Memo()

    def of(self, rows: Slice, work: str) -> RowSums:
        """Returns the per-row sums so far. `work` names the pass: a cut, or DECODING + a cut."""
        return self.results.once((rows, work), lambda: self._open_sums(rows, work))

    def _open_sums(self, rows: Slice, work: str) -> RowSums:
        weights = self.weights
        folder = weights.settings.resume if is_caching() and UNNAMED not in work else None
        # --quick stores its rows under the whole slice's key, so that the full run can reuse them.
        whole, places = rows.sample_of if rows.sample_of and work in _ROW_BY_ROW else (rows, None)
        key = self._resume_key(whole, work) if folder else {}
        sums = RowSums(len(rows.ids), folder, key, places)
        if sums.reused:
            what = f"{weights.name} on {rows.name}, {public_name(work)}"
            self.resumed[f"{what}, {weights.device}"] = sorted(sums.done)
            self.notes[f"{what}: {sums.reused} of {sums.rows} rows come from --resume"] = None
        for row in sorted(sums.missing()) if weights.proved and is_caching() else ():
            if (found := weights.proved.get((work, rows.ids[row].tobytes()))) is not None:
                sums.add([row], np.asarray(found))
        return sums

    def _resume_key(self, rows: Slice, work: str) -> dict[str, str]:
        """Lists everything that the sums depend on, so that stale ones are never reused."""
        use_true_fp32()
        device = self.weights.device
        key = self.weights.fingerprint(with_probe=work.startswith(DECODING)) | precision()
        key |= {"ids": rows.sha256, "shape": str(rows.ids.shape), "work": public_name(work)}
        key |= {"cut": self.cut_hashes.get((rows, work.removeprefix(DECODING)), "")}
        key |= {"cl33": _own_code_sha256(), "torch": torch.__version__}
        key |= {"transformers": metadata.version("transformers")}
        onednn = device.type == "cpu" and fastest_products().uses_onednn
        return key | {"device": f"{device} {device_name(device)}", "onednn": str(onednn)}

    def retrying(self, rows: Slice | tuple[int, int], work: Callable[[int], T]) -> T:
        """Calls `work` with a batch size, and halves that size whenever memory runs out.

        `rows` is a slice, or just its shape: (rows, length).
        """
        count, length = rows.ids.shape if isinstance(rows, Slice) else rows
        if length not in self._batch_sizes:
            self._batch_sizes[length] = self.weights.batch_rows(length)
        use_true_fp32()
        with torch.no_grad(), self._products as products:
            try:
                return work(self._batch_sizes[length])
            except torch.OutOfMemoryError as error:
                if self._batch_sizes[length] == 1:
                    cause = "one row does not fit in memory"
                    raise AuditError(f"{self.weights.device}: {cause}") from error
            finally:
                if products.fallback_reason:
                    self.notes[products.fallback_reason] = None
        self._batch_sizes[length] = min(self._batch_sizes[length], count + 1) // 2
        return self.retrying(rows, work)

    @cached_property
    def _products(self) -> fastest_products:
        return fastest_products()

    def progress(self, rows: Slice, label: str, total: int, unit: str = "row") -> Any:
        return progress(
            f"{self.weights.name} on {rows.name}: {public_name(label)}", unit, total=total
        )

    def run(
        self, rows: Slice, missing: set[int], label: str, step: Callable[[list[int]], str]
    ) -> None:
        """Calls `step` on each batch of the missing rows. It returns text for the progress bar."""
        todo = sorted(missing)

        def next_batch(size: int) -> None:
            bar.set_postfix_str(step(batch := todo[:size]), refresh=False)
            del todo[:size]
            bar.update(len(batch))

        with self.progress(rows, label, len(todo)) as bar:
            while todo:
                self.retrying(rows, next_batch)

    def table(
        self,
        rows: Slice,
        work: str,
        measure: Callable[[list[int]], Sums],
        so_far: Callable[[Sums], str] = lambda _: "",
    ) -> Sums:
        """Returns (rows, values), calling `measure` on each batch that is not cached.

        `so_far` formats the mean of the finished rows for the progress bar.
        """
        sums = self.of(rows, work)

        def step(batch: list[int]) -> str:
            sums.add(batch, measure(batch))
            return so_far(sums.mean)

        if missing := sums.missing():
            if work.startswith(DECODING):
                _ = self.weights.probe  # Binding traces F.linear, which a pass may replace.
            self.run(rows, missing, work, step)
        return sums.table()


@cache
def _own_code_sha256() -> str:
    """Hashes cl33's source, because editing a checkout does not change its version number."""
    sources = sorted(Path(cl33.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()
