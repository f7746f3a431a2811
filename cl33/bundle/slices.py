"""A slice is a fixed evaluation set of token ids: an .npy, or an .npz with each row's source."""

import hashlib
import math
import zipfile
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from cl33.bundle.damage import incompleteness
from cl33.bundle.inputs import reading
from cl33.errors import AuditError, IntegrityError, first_line

# This limits both a file and what an archive expands to. The release's largest slice has 0.2 MB.
MAX_SLICE_BYTES = 256 << 20
MAX_ID = 2**31 - 1
# The fewest rows of a sample, in all and from each source. A confidence interval needs two.
SAMPLED_ROWS, SAMPLED_A_SOURCE = 4, 2
NPZ_KEYS = ("ids", "src_id", "sources")

Ids = NDArray[np.uint16 | np.int32]


@dataclass(frozen=True, eq=False)
class Slice:
    name: str
    ids: NDArray[np.int32]  # (rows, length)
    sources: NDArray[np.str_] | None = None  # (rows,), the name of each row's source
    protocol: str = "rows as stored"
    # (rows,), for a slice that was cut from a text: the bytes of that text which each row scores.
    text_bytes: NDArray[np.int64] | None = None
    sample_of: "tuple[Slice, list[int]] | None" = None  # The whole slice, and the row indices.

    @cached_property
    def sha256(self) -> str:
        """Hashes the ids as little-endian int32, whatever type they were stored in."""
        return hashlib.sha256(self.ids.astype("<i4").tobytes()).hexdigest()

    @property
    def source_names(self) -> list[str]:
        return [] if self.sources is None else list(dict.fromkeys(self.sources.tolist()))

    def every(self, step: int, start: int = 0) -> "Slice":
        if step == 1:
            return self
        return replace(
            self,
            name=f"{self.name}[{start}::{step}]",
            ids=self.ids[start::step],
            sources=None if self.sources is None else self.sources[start::step],
            protocol=f"{self.protocol}; one row in {step}",
            text_bytes=None if self.text_bytes is None else self.text_bytes[start::step],
        )

    def sample(self) -> "Slice":
        """Draws a few rows from each source. The hash of the ids is the seed."""
        random = np.random.default_rng(int(self.sha256, 16))
        sources = np.zeros(len(self.ids)) if self.sources is None else self.sources
        pools = [np.flatnonzero(sources == name) for name in np.unique(sources)]
        each = max(SAMPLED_A_SOURCE, -(-SAMPLED_ROWS // len(pools)))
        places = np.sort(np.concatenate([random.permutation(pool)[:each] for pool in pools]))
        return Slice(
            f"a sample of {self.name}",
            self.ids[places],
            None if self.sources is None else self.sources[places],
            f"{self.protocol}; a seeded sample of {len(places)} of its {len(self.ids):,} rows",
            sample_of=(self, places.tolist()),
        )

    def require_vocabulary(self, size: int, model: str) -> None:
        if (largest := self.ids.max()) >= size:
            cause = f"holds the id {largest}, beyond the vocabulary of {size:,} in {model}"
            raise IntegrityError(f"{self.name}: {cause}")

    def repeated_rows(self) -> int:
        return len(self.ids) - len(np.unique(self.ids, axis=0))


def read_slice(path: Path, name: str) -> Slice:
    if reading(path).stat().st_size > MAX_SLICE_BYTES:
        raise AuditError(f"{name}: larger than the limit of {MAX_SLICE_BYTES:,} bytes")
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(b"PK"):
                return _read_archive(zipfile.ZipFile(file), name)
            return Slice(name, _token_ids(_read_array(file, name), name))
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        cause = incompleteness(path) or f"not a .npy or .npz of ids: {first_line(error)}"
        raise IntegrityError(f"{name}: {cause}") from error


def _require_within_limit(size: int, name: str) -> None:
    if size > MAX_SLICE_BYTES:
        raise AuditError(f"{name}: expands past the limit of {MAX_SLICE_BYTES:,} bytes")


def _read_array(file: IO[bytes], name: str) -> NDArray[Any]:
    """Checks the header first, because a few bytes can ask for any amount of memory."""
    formats = np.lib.format
    is_version_1 = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if is_version_1 else formats.read_array_header_2_0
    shape, _, dtype = read_header(file)
    _require_within_limit(math.prod(shape) * max(dtype.itemsize, 1), name)
    file.seek(0)
    return formats.read_array(file, allow_pickle=False)


def _read_archive(archive: zipfile.ZipFile, name: str) -> Slice:
    if missing := [key for key in NPZ_KEYS if f"{key}.npy" not in archive.namelist()]:
        cause = f"has no {' or '.join(missing)}; it needs ids, src_id, sources"
        raise IntegrityError(f"{name}: {cause}")
    _require_within_limit(sum(member.file_size for member in archive.infolist()), name)
    ids, src_id, sources = (_read_array(archive.open(f"{key}.npy"), name) for key in NPZ_KEYS)
    ids = _token_ids(ids, name)
    if sources.ndim != 1 or sources.dtype.kind not in "US" or len(set(sources)) < len(sources):
        raise IntegrityError(f"{name}: sources must be a list of distinct strings")
    if src_id.shape != (len(ids),) or src_id.dtype.kind not in "iu":
        raise IntegrityError(f"{name}: src_id must hold one integer for each of {len(ids)} rows")
    if src_id.min() < 0 or src_id.max() >= len(sources):
        raise IntegrityError(f"{name}: a src_id lies outside the {len(sources)} sources")
    _require_within_limit(len(ids) * sources.itemsize, name)
    return Slice(name, ids, sources.astype(str)[src_id])


def _token_ids(array: NDArray[Any], name: str) -> NDArray[np.int32]:
    if array.dtype.kind not in "iu":
        raise IntegrityError(f"{name}: holds {array.dtype.name} values; token ids are integers")
    if array.ndim != 2 or not array.size:
        raise IntegrityError(f"{name}: has shape {array.shape}; a slice is rows x ids")
    if array.min() < 0:
        raise IntegrityError(f"{name}: holds the negative id {array.min()}")
    if array.max() > MAX_ID:
        raise IntegrityError(f"{name}: holds the id {array.max()}, beyond any vocabulary")
    return np.ascontiguousarray(array, dtype=np.int32)
