"""Wraps a user's adapter file as an `OperatorModel`. docs/adapters.md has an example."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cl33.bundle.checkpoints import Checkpoint
from cl33.bundle.inputs import reading
from cl33.cuts import INNER_CUTS
from cl33.errors import AuditError, Unsupported
from cl33.foreign.witness.code import Code
from cl33.foreign.witness.tensors import Stop
from cl33.measure.protocol import BoundProbe
from cl33.measure.tiles import columns
from cl33.models.binding import Binding
from cl33.oplm.algebra import COEFFICIENTS
from cl33.oplm.record import Edit, Record

Call = Callable[..., Any]


class AdaptedModel:
    """Only `forward(ids, edit)` is required of the user's object."""

    def __init__(self, theirs: Any, call: Call, context: int, device: torch.device) -> None:
        self.theirs, self.call = theirs, call
        self.context: int = getattr(theirs, "context", context)
        ids = torch.zeros(1, 2, dtype=torch.int64, device=device)
        logits = call(theirs.forward, ids, lambda *record: Record(*_streams(record)))
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
            raise AuditError("the adapter's forward must return logits, (rows, time, vocabulary)")
        self.vocab_size = logits.shape[-1]

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        # The adapter always gets an edit to call, and may hand it a Record or three tensors.
        def edited(*record: Any) -> Record:
            checked = _as_record(_streams(record), ids)
            return edit(checked) if edit else checked

        logits: Tensor = self.call(self.theirs.forward, ids, edited)
        return logits

    def emit(self, ids: Tensor) -> Record:
        records = []

        def keep(record: Record) -> Record:
            records.append(record)
            raise Stop

        try:
            self.forward(ids, keep)
        except Stop:
            return records[0]
        raise AuditError("the adapter's forward never called edit on its record")

    def read(self, record: Record, cut: str | None = None) -> Tensor:
        if cut not in (None, *INNER_CUTS):  # An adapter might mistake it for another cut.
            raise Unsupported(f"an adapter has no {cut}")
        features: Tensor = self.call(self._optional("read"), record, cut)
        return features

    def head(self, features: Tensor) -> Tensor:
        logits: Tensor = getattr(self.theirs, "head", columns)(features, slice(None))
        return logits

    def rotors(self, record: Record) -> Tensor:
        rotors: Tensor = self.call(self._optional("rotors"), record)
        return rotors

    @property
    def embedding(self) -> Tensor:
        embedding: Tensor = self._optional("embedding")
        return embedding

    def _optional(self, name: str) -> Any:
        if not hasattr(self.theirs, name):
            raise Unsupported(f"the adapter has no {name}")
        return getattr(self.theirs, name)


def _streams(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(arguments[0]) if len(arguments) == 1 else arguments


def _as_record(streams: tuple[Any, ...], ids: Tensor) -> Record:
    shapes = [tuple(getattr(stream, "shape", ())) for stream in streams]
    fits = all(shape[:2] == ids.shape and shape[3:] == (COEFFICIENTS,) for shape in shapes)
    if len(shapes) != 3 or not fits:
        raise AuditError(
            f"the adapter's streams are {shapes}; each must be (rows, time, blocks, 15)"
        )
    return Record(*streams)


class AdaptedProbe:
    def __init__(self, function: Call, call: Call, captured: Tensor) -> None:
        self.function, self.call = function, call
        self.record_width, self.vocab_size = captured.shape[-1], self.read(captured).shape[-1]

    def read(self, captured: Tensor) -> Tensor:
        logits: Tensor = self.call(self.function, captured)
        return logits

    def head(self, features: Tensor) -> Tensor:
        return features


class AdapterBinding(Binding):
    context_is_a_guess = True

    def __init__(self, code: Code, path: Path, checkpoint: Checkpoint, context: int) -> None:
        self.code, self.name, self.device = code, path.name, code.device
        self.functions = self._call(runpy.run_path, str(reading(path)))
        theirs = self._made("load_model", checkpoint.config, checkpoint)
        if not hasattr(theirs, "forward"):
            raise AuditError(f"{self.name}: load_model must return an object with a forward")
        parts = [theirs, *vars(theirs).values()]
        self.module = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        self.module.float().eval().requires_grad_(False).to(self.device)
        self.model = AdaptedModel(theirs, self._call, context, self.device)
        self.evidence = [f"the adapter {self.name}"]

    def probe(self, checkpoint: Checkpoint, script: object) -> BoundProbe:
        function = self._made("load_probe", checkpoint.metadata, checkpoint)
        if isinstance(function, nn.Module):
            function.float().eval().to(self.device)
        record = self.model.emit(torch.zeros(1, 2, dtype=torch.int64, device=self.device))
        return BoundProbe(AdaptedProbe(function, self._call, record.captured()[0]), self.model.emit)

    def _made(self, maker: str, settings: dict[str, Any], checkpoint: Checkpoint) -> Any:
        if maker not in self.functions:
            raise AuditError(f"{self.name}: defines no {maker}, which {checkpoint.name} needs")
        return self._call(self.functions[maker], checkpoint.state, settings)

    def _call(self, function: Call, *arguments: Any) -> Any:
        with self.code.active():
            try:
                return function(*arguments)
            except (AuditError, torch.OutOfMemoryError):
                raise
            except (Exception, SystemExit) as error:
                if isinstance(error, ImportError) and self.code.withheld:
                    raise self.code.trust_error() from error
                cause = f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
                raise AuditError(f"{self.name}: {cause}") from error
