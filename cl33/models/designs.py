"""Our model behind the audit's protocol, and the designs of the training controls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaForCausalLM

from cl33.cuts import INNER_CUTS
from cl33.errors import Unsupported
from cl33.models.config import MEMORY_CUTS, Design, LMConfig
from cl33.models.plain import PlainLM
from cl33.oplm import algebra
from cl33.oplm.configuration_cl33 import OperatorConfig, backbone_config
from cl33.oplm.modeling_cl33 import OperatorForCausalLM, blindfolded
from cl33.oplm.readout import Readout
from cl33.oplm.record import Edit, Record


class OperatorLM(nn.Module):
    """Shows an `OperatorForCausalLM` as an `OperatorModel`. The two have the same modules."""

    network: OperatorForCausalLM

    def __init__(self, config: LMConfig) -> None:
        super().__init__()
        self.config, self.vocab_size, self.context = config, config.vocab_size, config.context
        network = vars(self)["network"] = OperatorForCausalLM(OperatorConfig(**dict(config)))
        self._modules = network._modules

    @property
    def embedding(self) -> Tensor:
        return self.network.get_input_embeddings().weight

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        return self.network(ids, use_cache=False, edit=edit).logits

    def emit(self, ids: Tensor) -> Record:
        return self.network.emitter(ids)

    @contextmanager
    def emitting_once(self, ids: Tensor) -> Iterator[None]:
        """Caches the record of this tensor, so that all cuts of a batch share one emitter run."""
        emitter: Any = self.network.emitter
        records: list[Record] = []
        emit, own = emitter.forward, vars(emitter).get("forward")

        def cached(given: Tensor, *others: Any) -> Record:
            if given is ids and not records:
                records.append(emit(given, *others))
            return records[0].clone() if given is ids else emit(given, *others)

        emitter.forward = cached
        try:
            yield
        finally:
            vars(emitter).update(forward=own) if own else delattr(emitter, "forward")

    def read(self, record: Record, cut: str | None = None) -> Tensor:
        if cut in MEMORY_CUTS and not getattr(self.config, MEMORY_CUTS[cut]):
            raise Unsupported(f"this model has no {cut.removesuffix('_off')} memory")
        if cut not in (None, *INNER_CUTS, *MEMORY_CUTS):
            raise Unsupported(f"the readout has no cut named {cut}")
        return self.network.readout(record, cut)

    def head(self, features: Tensor) -> Tensor:
        return self.network.lm_head(features)

    def rotors(self, record: Record) -> Tensor:
        return algebra.exp(record.Bs)


class NoTower(Readout):
    """A linear map of the states and the attended states. Bs acts through the scan alone."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__(config)
        width = config.blocks * 2 * algebra.DIM
        self.tower = nn.Sequential(nn.Linear(width, config.features))

    def features(self, record: Record, states: Tensor, attended: Tensor) -> Tensor:
        seen = torch.cat([states, attended[..., : algebra.DIM]], dim=-1)
        features: Tensor = self.norm(self.tower(seen.flatten(2)))
        return features


class IdentityScan(Readout):
    """The states never move, so Bs reaches the tower only directly and through the attention."""

    def states(self, Bs: Tensor, start: Tensor, restarts: Tensor | None = None) -> Tensor:
        return F.normalize(start, dim=-1).unsqueeze(-3).expand(*Bs.shape[:3], -1)


class NoTowerLM(OperatorLM):
    def __init__(self, config: LMConfig) -> None:
        super().__init__(config)
        self.readout = NoTower(config)


class IdentityScanLM(OperatorLM):
    def __init__(self, config: LMConfig) -> None:
        super().__init__(config)
        self.readout = IdentityScan(config)

    def rotors(self, record: Record) -> Tensor:
        raise Unsupported("this model's scan is the identity, so it has no rotors")


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _plain(config: LMConfig) -> PlainLM:
    network = LlamaForCausalLM(backbone_config(config))
    blindfolded(network.model, config.visible_ids)
    network.lm_head = nn.Linear(config.width, config.vocab_size)
    nn.init.zeros_(network.lm_head.bias)
    if config.tied:
        network.lm_head.weight = network.model.embed_tokens.weight
    return PlainLM(network)


def matched_transformer(config: LMConfig) -> PlainLM:
    """Builds a transformer with as many parameters as the operator model of this config.

    One more layer stands in for the readout, and the width of the MLPs makes up the difference.
    """
    deeper = config.model_copy(update={"layers": config.layers + 1})
    with torch.device("meta"):
        spare = count_parameters(OperatorLM(config)) - count_parameters(_plain(deeper))
    units = round(spare / (3 * config.width * deeper.layers))  # A gated MLP has three matrices.
    return _plain(deeper.model_copy(update={"mlp_width": max(1, config.mlp_width + units)}))


Builder = Callable[[LMConfig], OperatorLM | PlainLM]
BUILDERS: dict[Design, Builder] = {
    "whole": OperatorLM,
    "no_tower": NoTowerLM,
    "identity_scan": IdentityScanLM,
    "plain": matched_transformer,
}
# A checkpoint stores its design as the name of the model's class.
STORED_DESIGNS: dict[str, Design] = {
    "OperatorLM": "whole",
    "NoTowerLM": "no_tower",
    "IdentityScanLM": "identity_scan",
    "PlainLM": "plain",
}


def build(design: Design, config: LMConfig) -> OperatorLM | PlainLM:
    """Builds an untrained model. From one seed, the operator designs start with one emitter."""
    return BUILDERS[design](config)
