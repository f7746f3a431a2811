"""Whether information goes only where it should. Each returns the largest change in any logit."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from cl33.errors import AuditError
from cl33.measure.cuts import ops_off
from cl33.measure.figure import Figure
from cl33.measure.protocol import Decoder, OperatorModel, forward_edited

SWAP_PAIRS = 3
PROBED_POSITIONS = 256


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """NaN if either holds a NaN, or both the same infinity. In pieces, as logits are large."""
    pieces = zip(a.flatten(0, -2).split(64), b.flatten(0, -2).split(64), strict=True)
    return torch.stack([(left - right).abs().max() for left, right in pieces]).max()


def _largest(gaps: Iterable[Tensor]) -> Figure:
    return Figure(float(torch.stack(list(gaps)).max()), "logits")


def _pair(ids: Tensor, row: int, vocab_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A row, and a text that differs from it at every position: a far row, nudged where equal."""
    text, other = ids[[row, (row + len(ids) // 2) % len(ids)]].to(device, torch.int64).split(1)
    return text, torch.where(other == text, (text + 1) % vocab_size, other)


@torch.no_grad()
def bypass(model: OperatorModel, ids: Tensor, device: torch.device) -> Figure:
    """The swap test: text A run with text B's record must give B's logits."""

    def swapped(row: int) -> Tensor:
        text, other = _pair(ids, row, model.vocab_size, device)
        logits, record = model.forward(text), model.emit(text)
        return _gap(logits, forward_edited(model, other, lambda _: record))

    rows = {pair * len(ids) // (2 * SWAP_PAIRS) for pair in range(SWAP_PAIRS)}
    return _largest(map(swapped, sorted(rows)))


@torch.no_grad()
def future_leak(model: OperatorModel, ids: Tensor, device: torch.device) -> Figure:
    """Changes a text from some position on: the logits and the record before it must stay.

    The length is kept, because truncating changes the kernels and so the rounding.
    """
    length = ids.shape[1]
    if length < 2:
        raise AuditError("rows of one position have no future to leak from")
    text, other = _pair(ids, 0, model.vocab_size, device)

    def outputs(row: Tensor) -> tuple[Tensor, Tensor]:
        return model.forward(row), torch.cat(model.emit(row), -1).flatten(2)

    before = outputs(text)

    def changed_from(split: int) -> Tensor:
        after = outputs(torch.cat([text[:, :split], other[:, split:]], 1))
        pairs = zip(before, after, strict=True)
        return torch.stack([_gap(old[:, :split], new[:, :split]) for old, new in pairs]).max()

    # An odd split falls inside any power-of-two chunk that attends both ways.
    return _largest(map(changed_from, sorted({1, min(length // 2 | 1, length - 1), length - 1})))


@torch.no_grad()
def probe_side_channel(
    model: OperatorModel, probe: Decoder, ids: Tensor, device: torch.device
) -> Figure:
    """Decodes a record just after the model emitted it, and again after it read another text."""
    text, other = _pair(ids[:, :PROBED_POSITIONS], 0, model.vocab_size, device)
    captured = model.emit(text).captured().flatten(0, 1)
    fresh = probe.head(probe.read(captured))
    model.emit(other)
    return _largest([_gap(fresh, probe.head(probe.read(captured)))])


@torch.no_grad()
def switch_gap(
    model: OperatorModel, switched: Callable[[Tensor], Tensor], ids: Tensor, device: torch.device
) -> Figure:
    """A model's own ops-off switch against our zeroing of Bs."""
    text = ids[:1, :PROBED_POSITIONS].to(device, torch.int64)
    return _largest([_gap(switched(text), forward_edited(model, text, ops_off))])
