"""The interface through which measurements call a model or a probe, ours or foreign."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from cl33.errors import AuditError
from cl33.measure.logits import Logits, logits_of
from cl33.oplm.record import Edit, Record


class OperatorModel(Protocol):
    """`forward` and `emit` are required. The rest may raise `Unsupported`.

    Our own model also has `emitting_once`, which saves repeated work.
    """

    vocab_size: int
    context: int

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        """Returns logits, (rows, time, vocabulary). `edit` replaces the record in mid-pass."""

    def emit(self, ids: Tensor) -> Record: ...

    def read(self, record: Record, cut: str | None = None) -> Tensor:
        """Runs only the readout, for the inner cuts. Uncut, `head` of it equals `forward`."""

    def head(self, features: Tensor) -> Tensor: ...

    def rotors(self, record: Record) -> Tensor:
        """Returns the rotors as the scan gets them, (rows, time, blocks, 6, 6)."""

    @property
    def embedding(self) -> Tensor: ...


class Decoder(Protocol):
    """A probe: a captured record (..., record_width) → features → logits."""

    record_width: int
    vocab_size: int

    def read(self, captured: Tensor) -> Tensor: ...

    def head(self, features: Tensor) -> Tensor: ...


class BoundProbe(NamedTuple):
    decoder: Decoder
    emit: Callable[[Tensor], Record]  # Maps ids to the record that this probe was trained on.
    evidence: str = ""
    caution: str = ""


def forward_edited(model: OperatorModel, ids: Tensor, edit: Edit | None) -> Tensor:
    """Calls `forward`, and raises if the model never called `edit`."""
    if edit is None:
        return model.forward(ids)
    fired = False

    def watched(record: Record) -> Record:
        nonlocal fired
        fired = True
        return edit(record)

    logits = model.forward(ids, watched)
    if not fired:
        raise AuditError("the model's forward pass never applied the edit to its record")
    return logits


def model_logits(model: OperatorModel, ids: Tensor, edit: Edit | None = None) -> Logits:
    return logits_of(lambda: forward_edited(model, ids, edit), ids.numel(), model.vocab_size)


def recorded_pass(
    model: OperatorModel, ids: Tensor, edit: Edit | None = None
) -> tuple[Logits, Record]:
    """Returns the logits of a pass, and the record that it had before any edit."""
    records = []

    def keep(record: Record) -> Record:
        records.append(record.clone())
        return edit(record) if edit else record

    return model_logits(model, ids, keep), records[-1]
