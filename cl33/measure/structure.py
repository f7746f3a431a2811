"""Tests of information flow. Each returns a change in the logits that should be zero."""

from collections.abc import Callable

import torch
from torch import Tensor

from cl33.errors import UnmetAssumption
from cl33.measure.assumptions import REPEATABLE, SAME_RESULT, require_assumptions
from cl33.measure.decoding import probe_logits
from cl33.measure.edits import ops_off
from cl33.measure.figure import Figure
from cl33.measure.logits import Logits, logits_of
from cl33.measure.protocol import BoundProbe, OperatorModel, model_logits, recorded_pass
from cl33.oplm.record import Record

SWITCH_POSITIONS = 256


def other_text(ids: Tensor, rows: list[int], vocab_size: int) -> Tensor:
    """Returns distant rows of the slice, changed where needed to differ at every position."""
    text, other = ids[rows].long(), ids[[(row + len(ids) // 2) % len(ids) for row in rows]].long()
    return torch.where(other == text, (text + 1) % vocab_size, other)


def gap_figure(gap: float, covered: str, worst: str = "") -> Figure:
    figure = Figure(gap, "logits")
    figure.covered, figure.worst = covered, worst
    return figure


def swap_gaps(
    model: OperatorModel, text: Tensor, other: Tensor, native: Logits, record: Record
) -> Tensor:
    """The swap test: another text, run with this text's record, must give this text's logits.

    `native` and `record` are those of `text`. Returns the change at each position, (rows, time).
    """

    def swapped(record: Record) -> Logits:
        return model_logits(model, other, lambda _: record.clone())

    gaps = native.gaps(swapped(record))
    if gaps.max() > REPEATABLE / 10:
        # Editing a record may change which kernels run, so both sides are now run with an edit.
        edited, record = recorded_pass(model, text)
        gaps, edit_gap = edited.gaps(swapped(record)), float(native.gaps(edited).max())
        if gaps.max() > REPEATABLE or edit_gap > SAME_RESULT:
            require_assumptions(lambda ids: model_logits(model, ids), text, other, "the model")
        if edit_gap > SAME_RESULT and not gaps.max() > REPEATABLE:
            raise UnmetAssumption(
                f"an edit that changes nothing moves the model's logits by {edit_gap:.2g}, so its"
                " edited passes do not show what its plain pass does"
            )
    return gaps.view_as(text)


@torch.no_grad()
def probe_side_channel(probe: BoundProbe, text: Tensor, other: Tensor) -> Figure:
    """Decodes one record twice, running the model on another text in between."""
    record = probe.emit(text)
    fresh = probe_logits(probe.decoder, record)
    probe.emit(other)
    gap = float(fresh.gaps(probe_logits(probe.decoder, record)).max())
    covered = "the first row" if len(text) == 1 else f"the first {len(text)} rows"
    return gap_figure(gap, covered, "the probe's output depends on the text last read")


@torch.no_grad()
def switch_gap(
    model: OperatorModel, switched: Callable[[Tensor], Tensor], ids: Tensor, device: torch.device
) -> Figure:
    """Compares a model's own ops-off switch with our zeroing of Bs."""
    text = ids[:1, :SWITCH_POSITIONS].to(device, torch.int64)
    theirs = logits_of(lambda: switched(text), text.numel(), model.vocab_size)
    gap = float(theirs.gaps(model_logits(model, text, ops_off)).max())
    return gap_figure(gap, f"{text.numel()} positions of the first row")
