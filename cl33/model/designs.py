"""The models of the training controls: ours, ours less one part, and a plain transformer."""

import torch
from torch import Tensor, nn
from transformers import LlamaForCausalLM

from cl33 import algebra
from cl33.errors import Unsupported
from cl33.model.config import Design, LMConfig
from cl33.model.lm import OperatorLM, Readout, backbone_config, scan
from cl33.model.plain import PlainLM
from cl33.record import Record


class NoTower(Readout):
    """One linear map of the states and what they attend to, so Bs acts through the scan alone."""

    def __init__(self, config: LMConfig) -> None:
        super().__init__(config)
        width = config.blocks * 2 * algebra.DIM
        self.tower = nn.Sequential(nn.Linear(width, config.features))

    def forward(self, record: Record, cut: str | None = None) -> Tensor:
        if cut:
            raise Unsupported(f"the readout with no tower has no cut named {cut}")
        states = scan(algebra.exp(record.Bs), self.start)
        seen = torch.cat([states, self.attend(record, states)], dim=-1)
        features: Tensor = self.norm(self.tower(seen.flatten(2)))
        return features


class IdentityScan(Readout):
    """The states never move, so the attention over them is idle too: only the tower sees Bs."""

    def forward(self, record: Record, cut: str | None = None) -> Tensor:
        return super().forward(record, "scan_pinned")


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _plain(config: LMConfig) -> PlainLM:
    network = LlamaForCausalLM(backbone_config(config))
    network.lm_head = nn.Linear(config.width, config.vocab_size)
    nn.init.zeros_(network.lm_head.bias)
    if config.tied:
        network.lm_head.weight = network.model.embed_tokens.weight
    return PlainLM(network)


def matched_transformer(config: LMConfig) -> PlainLM:
    """One more layer stands in for the readout, and the MLPs' width evens out the parameters."""
    deeper = config.model_copy(update={"layers": config.layers + 1})
    with torch.device("meta"):
        spare = count_parameters(OperatorLM(config)) - count_parameters(_plain(deeper))
    units = round(spare / (3 * config.width * deeper.layers))  # a gated MLP has three matrices
    return _plain(deeper.model_copy(update={"mlp_width": max(1, config.mlp_width + units)}))


def build(design: Design, config: LMConfig) -> OperatorLM | PlainLM:
    """From one seed, the three operator designs start with the same emitter."""
    if design == "plain":
        return matched_transformer(config)
    model = OperatorLM(config)
    if design != "whole":
        model.readout = {"no_tower": NoTower, "identity_scan": IdentityScan}[design](config)
    return model
