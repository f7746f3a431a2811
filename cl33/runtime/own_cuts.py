"""Looks at what a user's cut does to the record, before any figure rests on it."""

import hashlib
import inspect
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from cl33.cuts import Cut
from cl33.errors import AuditError
from cl33.measure.edits import apply_function
from cl33.record import Record


def examine(cut: Cut, records: Iterable[Record]) -> str:
    """Refuses a cut that changes none of the records. Returns a hash for `--resume` to go by.

    It is of the function's file, and of the first record that the function changes. The second
    notices a change in a value or a helper that the function takes from elsewhere.
    """
    for record in records:
        edited = apply_function(cut, record)
        if not all(map(torch.equal, record, edited)):
            digest = hashlib.sha256(torch.cat(edited, -1).float().cpu().numpy().tobytes())
            with suppress(TypeError, OSError):  # A function that was typed in has no file.
                digest.update(Path(inspect.getfile(cut.function)).read_bytes())  # type: ignore[arg-type]
            return digest.hexdigest()
    raise AuditError(f"{cut.label}: changes nothing in the record of any row, so it is no cut")
