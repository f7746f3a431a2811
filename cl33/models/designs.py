"""The models of the training controls: ours, ours without one part, and a plain transformer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaForCausalLM

from cl33 import algebra
from cl33.errors import Unsupported
from cl33.models.config import Design, LMConfig
from cl33.models.lm import OperatorLM, Readout, backbone_config, blindfolded
from cl33.models.plain import PlainLM
from cl33.record import Record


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

    def states(self, Bs: Tensor, start: Tensor) -> Tensor:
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
    blindfolded(network.model, config)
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
