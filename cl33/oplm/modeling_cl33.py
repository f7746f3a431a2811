"""The operator-only language model: a transformer emits a record, and a readout sees only that."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, LlamaModel, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .algebra import COEFFICIENTS
from .configuration_cl33 import OperatorConfig, backbone_config
from .memories import TapeMemory  # noqa: F401 - transformers 5.5 loads only the files named here
from .readout import Readout, plane_scales
from .record import Edit, Record

_FOR_THE_LOSS = ("num_items_in_batch", "shift_labels")


def blindfolded(backbone: LlamaModel, visible_ids: int | None) -> LlamaModel:
    """Makes the backbone see each id modulo `visible_ids`, if that is set."""
    if visible_ids:
        backbone.embed_tokens.register_forward_pre_hook(lambda _, ids: ids[0] % visible_ids)
    return backbone


class Emitter(nn.Module):
    def __init__(self, config: OperatorConfig) -> None:
        super().__init__()
        self.scales = plane_scales(config)
        self.backbone = blindfolded(LlamaModel(backbone_config(config)), config.visible_ids)
        self.streams = nn.Linear(config.width, 3 * config.blocks * COEFFICIENTS, bias=False)
        nn.init.normal_(self.streams.weight, std=0.2 / config.width**0.5)

    def forward(self, ids: Tensor | None, *others: Any) -> Record:
        """`others` go to Llama by position, as versions of transformers name them differently."""
        hidden = self.backbone(ids, *others).last_hidden_state
        Bs, Bq, Bk = self.streams(hidden).tanh().unflatten(-1, (3, -1, COEFFICIENTS)).unbind(2)
        # The scales are applied here, so that a rotor is exactly exp(Ω(Bs)) of the record.
        return Record(Bs * Bs.new_tensor(self.scales), Bq, Bk)


class OperatorForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = OperatorConfig
    _auto_class = "AutoModelForCausalLM"
    _no_split_modules = ["LlamaDecoderLayer", "Readout"]  # noqa: RUF012
    _tied_weights_keys = {"lm_head.weight": "emitter.backbone.embed_tokens.weight"}  # noqa: RUF012
    _supports_sdpa = True
    _is_built = False

    def __init__(self, config: OperatorConfig) -> None:
        super().__init__(config)
        self.emitter, self.readout = Emitter(config), Readout(config)
        self.lm_head = nn.Linear(config.features, config.vocab_size, bias=False, device="meta")
        self.lm_head.weight = self.get_input_embeddings().weight
        if not config.tied:
            self.lm_head.weight = nn.Parameter(
                0.02 * torch.randn(config.vocab_size, config.features)
            )
        if not config.centred:
            self.lm_head.bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.post_init()
        self._is_built = True

    def _init_weights(self, module: nn.Module) -> None:
        """Each part draws its own first weights. This draws those that are added or not stored."""
        if self._is_built:
            super()._init_weights(module)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.emitter.backbone.embed_tokens

    def set_input_embeddings(self, embeddings: nn.Module) -> None:
        self.emitter.backbone.embed_tokens = embeddings

    @can_return_tuple  # type: ignore[untyped-decorator]
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        past_key_values: DynamicCache | None = None,
        edit: Edit | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """The arguments are Llama's. `edit` replaces the record, before the readout sees it."""
        for_the_loss = {name: others.pop(name) for name in _FOR_THE_LOSS if name in others}
        if asked := [name for name, one in others.items() if one is not None and one is not False]:
            raise ValueError(f"{type(self).__name__} does not take {', '.join(asked)}")
        cache = past_key_values if cache is None else cache
        if not isinstance(cache, DynamicCache | None):
            raise ValueError(f"the cache must be a DynamicCache, not a {type(cache).__name__}")
        samples, is_packed = _samples(attention_mask, position_ids, cache)
        if is_packed:  # Llama keeps packed samples apart only if it gets no mask and no cache.
            attention_mask = None
        elif cache is None and (not self.training if use_cache is None else use_cache):
            cache = DynamicCache()

        record = self.emitter(input_ids, attention_mask, position_ids, cache, inputs_embeds)
        features = self.readout(edit(record) if edit else record, None, samples, cache)
        if isinstance(logits_to_keep, Tensor):
            features = features[:, logits_to_keep]
        elif logits_to_keep:
            features = features[:, -logits_to_keep:]
        logits, loss = self.lm_head(features), None
        if labels is not None:
            loss = self.loss_function(logits, labels, logits.shape[-1], **for_the_loss)
        return CausalLMOutputWithPast(loss, logits, cache)


def _samples(
    mask: Tensor | None, positions: Tensor | None, cache: DynamicCache | None
) -> tuple[Tensor | None, bool]:
    """Numbers each position by its sample, (rows, time), with 0 for padding. None is one a row.

    It also says whether the rows are packed: whether `positions` start again within one.
    """
    if mask is not None and (mask.ndim != 2 or mask.max() > 1):
        raise ValueError(
            "attention_mask must be (rows, time), with 1 for a token and 0 for padding"
        )
    padded = None if mask is None or mask.all() else mask.long()
    if positions is None:
        return padded, False
    restarts = positions.diff() != 1
    if padded is not None:
        is_token = padded[:, -positions.shape[1] :].bool()
        restarts = restarts & is_token[:, 1:] & is_token[:, :-1]
    if not restarts.any():
        return padded, False
    if padded is not None or cache is not None:
        raise ValueError("position_ids that start again within a row go with no padding or cache")
    return nn.functional.pad(restarts, (1, 0), value=True).cumsum(1), True
