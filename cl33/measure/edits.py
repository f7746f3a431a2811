"""Turns a cut into an edit of the record that a model's `forward` takes, or a module's hook."""

import hashlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.hooks import RemovableHandle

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


class ModuleCuts:
    """`run(row)` is a native pass over one row of the slice. It is used to compute means."""

    def __init__(self, root: nn.Module, run: Callable[[int], object], rows: int, time: int) -> None:
        self.root, self.run, self.rows, self.time = root, run, rows, time
        self._means: dict[str, dict[int, Tensor]] = {}

    def applied(self, cut: Cut) -> RemovableHandle:
        """Returns a context manager, inside which every pass is cut."""
        if cut.edit == "zero":
            return self._hooked(cut, lambda _, output: output.new_zeros(output.shape))
        if cut.module not in self._means:
            self._means[cut.module] = self._mean(cut)
        means = self._means[cut.module]
        return self._hooked(cut, lambda slot, output: output.clone().copy_(means[slot]))

    def _mean(self, cut: Cut) -> dict[int, Tensor]:
        """Averages each tensor that the module returns over every position of the slice."""
        means: dict[int, list[Tensor]] = defaultdict(list)

        def keep(slot: int, output: Tensor) -> Tensor:
            if not output.is_floating_point():
                raise AuditError(f"{cut.name}: that module returns integers, which have no mean")
            by_position = output[0] if output.shape[:2] == (1, self.time) else output
            if by_position.shape[:1] != (self.time,):
                if not slot:
                    cause = f"its output, {[*output.shape]}, has no entry for each position"
                    raise AuditError(f"{cut.name}: {cause}")
                # An extra output, such as attention weights, gets one mean for all its entries.
                by_position = output.flatten()
            means[slot].append(by_position.double().mean(0))
            return output

        with self._hooked(cut, keep):
            for row in range(self.rows):
                self.run(row)
        return {slot: sum(some[1:], some[0]) / len(some) for slot, some in means.items()}

    def _hooked(self, cut: Cut, change: Callable[[int, Tensor], Tensor]) -> RemovableHandle:
        """Calls `change` on each tensor that the module returns, with its index among them."""
        modules = dict(self.root.named_modules(remove_duplicate=False))
        if cut.module not in modules:
            near = ", ".join(get_close_matches(cut.module, modules, 3, 0))
            raise AuditError(f"{cut.name}: the model has no such module; the nearest are {near}")

        def changed(slot: int, part: Any) -> Any:
            if not isinstance(part, Tensor | None):
                kind = type(part).__name__
                raise AuditError(f"{cut.name}: cannot cut the {kind} that the module returns")
            return None if part is None else change(slot, part)

        def hook(_: nn.Module, inputs: Any, output: Any) -> Any:
            parts, structure = tree_flatten(output)
            return tree_unflatten([changed(*part) for part in enumerate(parts)], structure)

        return modules[cut.module].register_forward_hook(hook)
