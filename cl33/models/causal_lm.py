"""Shows any model of the audit's protocol to `transformers`, which then generates with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from cl33.errors import AuditError
from cl33.measure.logits import Logits
from cl33.measure.protocol import OperatorModel, model_logits
from cl33.models.designs import OperatorLM

Pass = Callable[[Tensor], Logits]  # A whole pass over ids, (rows, time), perhaps under a cut.
GREEDY_BELOW = 1e-6  # Dividing the logits by a smaller temperature could overflow.


class ProtocolLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """It has no cache, so each token costs a whole pass, on as much text as the context holds."""

    def __init__(self, model: OperatorModel, device: torch.device, run: Pass | None = None) -> None:
        sizes = {"vocab_size": model.vocab_size, "max_position_embeddings": model.context}
        super().__init__(PreTrainedConfig(**sizes, num_hidden_layers=0))
        self.run, self.context = run or partial(model_logits, model), model.context
        # `transformers` reads a model's device and type off its first parameter.
        self.anchor = torch.nn.Parameter(torch.zeros(0, device=device), requires_grad=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        logits_to_keep: int = 0,
        return_dict: bool = True,
    ) -> CausalLMOutput:
        if attention_mask is not None and not attention_mask.all():
            raise AuditError("this model takes no attention_mask with padding; use a batch of one")
        found = self.run(input_ids[:, -self.context :])
        features = found.features.unflatten(0, (len(input_ids), -1))[:, -logits_to_keep:]
        return CausalLMOutput(
            logits=found.head(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        )

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> dict[str, Any]:
        return {"input_ids": input_ids, "attention_mask": attention_mask, "logits_to_keep": 1}


def continued(
    model: OperatorModel,
    device: torch.device,
    prompt: list[int],
    ends: list[int],
    count: int,
    run: Pass | None = None,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    seed: int = 0,
) -> list[int]:
    """Returns up to `count` tokens after a prompt, without the one of `ends` that stopped them."""
    settings: dict[str, Any] = {"eos_token_id": ends or None, "pad_token_id": next(iter(ends), 0)}
    if temperature >= GREEDY_BELOW:
        settings |= {"do_sample": True, "temperature": float(temperature), "top_k": top_k}
    if isinstance(model, OperatorLM) and not run and len(prompt) + count <= model.context:
        network = model.network
    else:
        network = ProtocolLM(model, device, run)
        settings["use_cache"] = False
    ids = torch.tensor([prompt], device=device)
    with torch.random.fork_rng([device] * (device.type == "cuda")):
        torch.manual_seed(seed)
        written = network.generate(
            ids,
            GenerationConfig(max_new_tokens=count, **settings),
            logits_processor=[_require_finite],
            attention_mask=torch.ones_like(ids),
        )
    return [token for token in written[0, len(prompt) :].tolist() if token not in ends]


def _require_finite(ids: Tensor, logits: Tensor) -> Tensor:
    if not logits.max().isfinite():  # A model may rule out some tokens with −∞.
        raise AuditError("the model's logits are not finite")
    return logits
