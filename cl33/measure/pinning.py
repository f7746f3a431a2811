"""Pins a persona: its record stands before a conversation's, and only the readout sees both."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cl33.measure.protocol import OperatorModel
from cl33.oplm.record import Record


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Pads with zeros on the right, where no earlier position of a causal model sees them."""
    return pad_sequence([torch.tensor(row, dtype=torch.int64) for row in rows], True).to(device)


def read_pinned(model: OperatorModel, personas: Sequence[Sequence[int]], ids: Tensor) -> Tensor:
    """Returns the features of ids (rows, time), with one persona pinned before each row.

    A persona is a list of ids, which may be empty. The emitter runs on it and on the row apart.
    """
    if not any(personas):
        return model.read(model.emit(ids))
    pinned, own = model.emit(padded(personas, ids.device)), model.emit(ids)
    lengths = ids.new_tensor([len(persona) for persona in personas])[:, None]
    longest, time = pinned.Bs.shape[1], ids.shape[1]
    # Each row skips its persona's padding, and repeats its own last position in place of it.
    places = torch.arange(longest + time, device=ids.device)
    places = (places + (places >= lengths) * (longest - lengths)).clamp(max=longest + time - 1)
    rows = torch.arange(len(ids), device=ids.device)[:, None]
    joined = Record(*(torch.cat(pair, 1)[rows, places] for pair in zip(pinned, own, strict=True)))
    return model.read(joined)[rows, lengths + torch.arange(time, device=ids.device)]
