"""Runs a foreign probe by replaying the torch operations of the readout script."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cl33.foreign.witness.probe_calls import Value
from cl33.foreign.witness.tensors import PRODUCTS, REARRANGEMENTS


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
        count, results = len(next(iter(given.values()))), []
        for start in range(0, count, self.positions):
            known = {}
            for value, tensor in given.items():
                block = tensor[start : start + self.positions]
                block = F.pad(block, (0, 0, 0, self.positions - len(block)))
                known[value] = block.reshape(value.tensor.shape).to(value.tensor.dtype)
            for value in self.operations:
                known[value] = value.compute(known, block.device)
            results.append(known[self.end].reshape(self.positions, -1))
        return torch.cat(results)[:count].float()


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
        self.affine = self._affine_head(variable, device)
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
        if self.affine:
            return F.linear(features, *self.affine)
        logits = self.tail({self.features: features.reshape(-1, features.shape[-1])})
        return logits.reshape(*features.shape[:-1], -1)

    def _affine_head(self, variable: set[Value], device: torch.device) -> tuple[Tensor, ...]:
        """Returns the head's weight and bias, if it is no more than these."""
        operations = self.tail.operations
        linear = PRODUCTS | REARRANGEMENTS | {"add", "__add__"}
        constants = [one.tensor for op in operations for one in op.inputs if one not in variable]
        features = self.features.tensor.detach().reshape(self.tail.positions, -1).to(device)
        if features.dtype != torch.float32 or not all(one.name in linear for one in operations):
            return ()
        bias = self.tail({self.features: torch.zeros_like(features)})[0].clone()
        logits = self.tail({self.features: features})
        for weight in (form for one in constants if one.ndim == 2 for form in (one, one.T)):
            fits = weight.shape == (self.vocab_size, features.shape[1])
            if fits and torch.allclose(F.linear(features, weight, bias), logits, atol=1e-4):
                return weight, bias
        return ()
