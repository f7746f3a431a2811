"""Lets `transformers` load the model, and generate with it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from cl33.models.lm import OperatorLM


class OperatorConfig(PretrainedConfig):  # type: ignore[misc]
    model_type = "cl33_oplm"
    attribute_map = {  # noqa: RUF012
        "max_position_embeddings": "context",
        "hidden_size": "width",
        "num_hidden_layers": "layers",
        "num_attention_heads": "heads",
    }


class OperatorForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = OperatorConfig

    def __init__(self, config: OperatorConfig) -> None:
        super().__init__(config)
        self.lm = OperatorLM(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.lm.emitter.backbone.embed_tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **_: Any,
    ) -> CausalLMOutput:
        """The scan has no mask, so each row's padding is moved to its end, where it is harmless."""
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
        order = mask.argsort(dim=1, descending=True, stable=True)
        features = self.lm.read(self.lm.emit(input_ids.gather(1, order)))
        logits = self.lm.head(features.take_along_dim(order.argsort(1)[..., None], 1))
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1])
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Tensor | None]:
        """There is no cache, so each step gets the whole text."""
        return {"input_ids": input_ids, "attention_mask": attention_mask}
