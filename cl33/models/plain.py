"""A plain causal LM from `transformers`, with the interface of an operator model.

The input of its output layer stands in for Bs, and Bq and Bk are empty. The same ablations and
scoring code then work on both kinds of model.
"""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cl33.errors import AuditError, Unsupported, first_line
from cl33.oplm.record import Edit, Record

# Configs give the context length under one of these names.
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
DEFAULT_CONTEXT = 1024


class _ReachedHead(Exception):
    """Ends a pass before the output layer, whose logits `emit` does not need."""


def _as_record(hidden: Tensor) -> Record:
    state = hidden[:, :, None]
    return Record(state, state[..., :0], state[..., :0])


def _position_limit(network: Any) -> int | None:
    """Returns the most tokens that one pass takes, or None if the config sets no limit."""
    config = network.config.get_text_config()
    limits = (getattr(config, key, None) for key in CONTEXT_KEYS)
    limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    # RoBERTa-style models number their positions from just after the padding id.
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return limit - padding - 1 if limit and padding is not None else limit


class PlainLM(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.vocab_size: int = network.get_output_embeddings().weight.shape[0]
        self.position_limit = _position_limit(network)
        self.context: int = self.position_limit or DEFAULT_CONTEXT
        ends = getattr(network.config.get_text_config(), "eos_token_id", None)
        self.end_of_text: int | None = next(iter(ends), None) if isinstance(ends, list) else ends

    @property
    def embedding(self) -> Tensor:
        return self.network.get_input_embeddings().weight

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        def replace(_: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
            return edit(_as_record(inputs[0])).Bs[:, :, 0] if edit else None

        with self.network.get_output_embeddings().register_forward_pre_hook(replace):
            return self._logits(ids)

    def emit(self, ids: Tensor) -> Record:
        """Hooks the output layer's input, which in RoBERTa is not the last hidden state."""
        reached: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
            reached.append(inputs[0])
            raise _ReachedHead

        layer = self.network.get_output_embeddings()
        with layer.register_forward_pre_hook(stop), suppress(_ReachedHead):
            self._logits(ids)
        if not reached or reached[0].shape[:-1] != ids.shape:
            name = type(self.network).__name__
            raise Unsupported(f"{name}: its output layer does not take one vector for each token")
        return _as_record(reached[0])

    def _logits(self, ids: Tensor) -> Tensor:
        try:
            return self.network(input_ids=ids, use_cache=False).logits
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError, TypeError, AttributeError) as error:
            cause = f"fails on rows of {ids.shape[1]:,} ids: {first_line(error)}"
            raise AuditError(f"{type(self.network).__name__}: {cause}") from error

    def read(self, record: Record, cut: str | None = None) -> Tensor:
        if cut:
            raise Unsupported(f"a plain transformer has no {cut}")
        return record.Bs[:, :, 0]

    def head(self, features: Tensor) -> Tensor:
        layer = self.network.get_output_embeddings()
        return F.linear(features, layer.weight, getattr(layer, "bias", None))

    def rotors(self, record: Record) -> Tensor:
        raise Unsupported("a plain transformer has no rotors")
