"""A plain causal LM from `transformers`, behind the protocol of an operator model.

Its last hidden state stands in for Bs, and Bq and Bk are empty. The cuts and the scorer that judge
operator models then apply to it unchanged.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from cl33.errors import Unsupported
from cl33.record import Edit, Record


def _as_record(hidden: Tensor) -> Record:
    state = hidden[:, :, None]
    return Record(state, state[..., :0], state[..., :0])


class PlainLM(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.vocab_size: int = network.get_output_embeddings().weight.shape[0]
        config = network.config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or 1024
        ends = getattr(config, "eos_token_id", None)
        self.end_of_text: int | None = ends[0] if isinstance(ends, list) else ends

    @property
    def embedding(self) -> Tensor:
        weight: Tensor = self.network.get_input_embeddings().weight
        return weight

    @property
    def head_weight(self) -> Tensor:
        weight: Tensor = self.network.get_output_embeddings().weight
        return weight

    @property
    def head_bias(self) -> Tensor:
        bias: Tensor = self.network.get_output_embeddings().bias
        return bias

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        def replace(_: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
            return edit(_as_record(inputs[0])).Bs[:, :, 0] if edit else None

        with self.network.get_output_embeddings().register_forward_pre_hook(replace):
            logits: Tensor = self.network(input_ids=ids, use_cache=False).logits
        return logits

    def emit(self, ids: Tensor) -> Record:
        return _as_record(self.network.base_model(input_ids=ids, use_cache=False)[0])

    def read(self, record: Record, cut: str | None = None) -> Tensor:
        if cut:
            raise Unsupported(f"a plain transformer has no {cut}")
        return record.Bs[:, :, 0]

    def head(self, features: Tensor, vocabulary: slice = slice(None)) -> Tensor:
        bias = self.network.get_output_embeddings().bias
        weight = self.head_weight[vocabulary]
        return F.linear(features, weight, None if bias is None else bias[vocabulary])

    def rotors(self, record: Record) -> Tensor:
        raise Unsupported("a plain transformer has no rotors")
