"""Runs a foreign probe by replaying the torch operations of the readout script."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cl33.foreign.witness.probe_calls import Value
from cl33.foreign.witness.tensors import PRODUCTS, REARRANGEMENTS
from cl33.measure.logits import logits_of


class Path(NamedTuple):
    """A recorded sequence of operations, which must be replayed on `positions` positions."""

    operations: list[Value]
    end: Value
    positions: int

    @classmethod
    def between(cls, starts: list[Value], end: Value, positions: int) -> "Path":
        depends, operations = dict.fromkeys(starts, True), []

        def visit(value: Value) -> bool:
            if value not in depends:
                depends[value] = any(list(map(visit, value.inputs)))
                operations.extend([value] * depends[value])
            return depends[value]

        visit(end)
        return cls(operations, end, positions)

    def __call__(self, given: dict[Value, Tensor]) -> Tensor:
        """Takes (n, width) for each start, and returns (n, width). The last block is padded."""
        blocks = zip(*(tensor.split(self.positions) for tensor in given.values()), strict=True)
        results = [self.block(dict(zip(given, some, strict=True))) for some in blocks]
        return torch.cat(results)[: len(next(iter(given.values())))].float()

    def block(self, given: dict[Value, Tensor]) -> Tensor:
        known = {}
        for value, tensor in given.items():
            padded = F.pad(tensor, (0, 0, 0, self.positions - len(tensor)))
            known[value] = padded.reshape(value.tensor.shape).to(value.tensor.dtype)
        for value in self.operations:
            known[value] = value.compute(known, tensor.device)
        return known[self.end].reshape(self.positions, -1)


class ReplayedProbe:
    """`inputs` gives, for each tensor that the script fed its probe, the record's columns in it."""

    def __init__(
        self, inputs: dict[Value, Tensor], logits: Value, record_width: int, device: torch.device
    ) -> None:
        self.inputs, self.record_width = inputs, record_width
        self.vocab_size = logits.tensor.shape[-1]
        positions = logits.tensor.shape[:-1].numel()
        path = Path.between(list(inputs), logits, positions)
        variable = {*inputs, *path.operations}
        self.layers = [value.name for value in path.operations if value.name not in REARRANGEMENTS]
        # The features are the last matmul's input, unless some path bypasses that matmul.
        products = [value for value in path.operations if value.name in PRODUCTS]
        self.features = next(
            (one for last in products[-1:] for one in last.inputs if one in variable), logits
        )
        self.tail = Path.between([self.features], logits, positions)
        used = {one for value in self.tail.operations for one in value.inputs}
        if (used & variable) - {self.features, *self.tail.operations}:
            self.features, self.tail = logits, Path([], logits, positions)
        self.body = Path.between(list(inputs), self.features, positions)
        for value in path.operations:
            for constant in (one for one in value.inputs if one not in variable):
                constant.tensor = constant.tensor.detach().to(device)
        # A head that is one linear layer can take any number of positions at once.
        sample = {self.features: self.features.tensor.detach().reshape(positions, -1).to(device)}
        self.affine = logits_of(lambda: self.tail.block(sample), positions, self.vocab_size)
        # Cuts the links to the rest of the script's pass, so that its tensors are freed.
        for start in {one for step in path.operations for one in step.inputs} - {*path.operations}:
            start.inputs, start.arguments = [], None

    def __call__(self, captured: Tensor) -> Tensor:
        return self.head(self.read(captured))

    def read(self, captured: Tensor) -> Tensor:
        flat = captured.reshape(-1, self.record_width)
        given = {value: flat[:, columns] for value, columns in self.inputs.items()}
        return self.body(given).reshape(*captured.shape[:-1], -1)

    def head(self, features: Tensor) -> Tensor:
        if self.affine.weight is not None and self.affine.features.dtype == features.dtype:
            return self.affine.head(features)
        logits = self.tail({self.features: features.reshape(-1, features.shape[-1])})
        return logits.reshape(*features.shape[:-1], -1)
