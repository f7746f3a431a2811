"""The probe: an MLP from one position's record to the token at that same position."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "selu": F.selu,
    "mish": F.mish,
    "softplus": F.softplus,
    "sigmoid": torch.sigmoid,
    "relu_squared": lambda x: F.relu(x).square(),
    "identity": lambda x: x,
}


class Probe(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.record_width, self.vocab_size = config.record_width, config.vocab_size
        self.hidden = nn.Linear(config.record_width, config.hidden)
        self.activation = ACTIVATIONS[config.activation]
        self.factor = (
            nn.Linear(config.hidden, config.rank, bias=False) if config.rank else nn.Identity()
        )
        self.output = nn.Linear(config.rank or config.hidden, config.vocab_size)

    def forward(self, captured: Tensor) -> Tensor:
        return self.head(self.read(captured))

    def read(self, captured: Tensor) -> Tensor:
        features: Tensor = self.factor(self.activation(self.hidden(captured)))
        return features

    def head(self, features: Tensor) -> Tensor:
        return F.linear(features, self.output.weight, self.output.bias)
