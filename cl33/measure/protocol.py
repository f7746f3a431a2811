"""How a measurement sees a model or a probe, ours or foreign."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from cl33.errors import AuditError
from cl33.record import Edit, Record


class OperatorModel(Protocol):
    """`forward` and `emit` are required. The rest may raise `Unsupported`."""

    vocab_size: int
    context: int

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        """The ground truth: the emitter really runs, and then `edit` replaces its record."""

    def emit(self, ids: Tensor) -> Record: ...

    def read(self, record: Record, cut: str | None = None) -> Tensor:
        """With `head`, the fast path. It is used only once it has matched `forward`."""

    def head(self, features: Tensor, vocabulary: slice = slice(None)) -> Tensor: ...

    def rotors(self, record: Record) -> Tensor:
        """(rows, time, blocks, 6, 6), as the scan gets them."""

    @property
    def embedding(self) -> Tensor: ...

    @property
    def head_weight(self) -> Tensor:
        """(vocabulary, features), where `head` is that matrix and a bias and nothing more."""


class Decoder(Protocol):
    """A probe: a captured record (..., record_width) → features → logits."""

    record_width: int
    vocab_size: int

    def read(self, captured: Tensor) -> Tensor: ...

    def head(self, features: Tensor, vocabulary: slice = slice(None)) -> Tensor: ...


class BoundProbe(NamedTuple):
    decoder: Decoder
    emit: Callable[[Tensor], Record]  # gives the record of some ids as this probe expects it


def forward_edited(model: OperatorModel, ids: Tensor, edit: Edit | None) -> Tensor:
    """`forward`, refusing to return logits from a pass that never made the edit."""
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
