"""Records the torch operations behind the readout script's logits, and replays them as a probe."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cl33.foreign.witness.observer import Observer
from cl33.foreign.witness.tensors import (
    PRODUCTS,
    REARRANGEMENTS,
    Stop,
    mapped,
    moved,
    name_of,
    tensors_in,
)
from cl33.measure.logits import logits_of

# A probe is a few operations long. Older ones are forgotten, so that their tensors can be freed.
KEPT_OPERATIONS = 300


@dataclass(eq=False)
class Value:
    """A tensor as the script had it, and the operation that made it, if that was recorded."""

    tensor: Tensor
    function: Callable[..., Any] | None = None
    arguments: Any = None  # (args, kwargs), with a Value in place of each tensor
    inputs: list["Value"] = field(default_factory=list)
    slot: int = 0

    @property
    def name(self) -> str:
        return name_of(self.function)

    def history(self, ends: Callable[["Value"], bool] = lambda _: False) -> list["Value"]:
        """Returns this value and all that it was made from, looking no further than `ends`."""
        seen, waiting = {self: None}, [self]
        while waiting:
            if not ends(value := waiting.pop()):
                waiting += [one for one in dict.fromkeys(value.inputs) if one not in seen]
                seen |= dict.fromkeys(value.inputs)
        return list(seen)

    def compute(self, known: dict["Value", Tensor], device: torch.device) -> Tensor:
        """Runs the operation again. An input that is not in `known` keeps its recorded value."""

        def filled(value: Any) -> Any:
            if isinstance(value, Value):
                return known.get(value, value.tensor)
            return moved(value, device)

        assert self.function
        args, kwargs = mapped(self.arguments, filled)
        result = self.function(*args, **kwargs)
        return args[0] if result is None else list(tensors_in(result))[self.slot]


class ProbeRecorder(Observer):
    """Stops the script at the first logits that it scores, and keeps them with their rows."""

    def __init__(self, ids: Tensor) -> None:
        super().__init__(ids, decodes=True)
        self.logits: Value | None = None
        self.rows: list[int] = []
        self._operations: deque[tuple[Any, Any, Any]] = deque(maxlen=KEPT_OPERATIONS)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        made = args[0] if name_of(func) == "__setitem__" else result
        if isinstance(made, Tensor | tuple):
            self._operations.append((func, (args, kwargs or {}), made))
        return result

    def on_scored(self, logits: Tensor, places: Tensor, given: Tensor) -> None:
        self.logits = _as_computed(self._value_of(given), logits.shape[-1])
        self.rows = places[[0, -1], 0].tolist()
        self._operations.clear()
        raise Stop

    def _value_of(self, tensor: Tensor) -> Value:
        values: dict[int, Value] = {}

        def value_of(item: Any) -> Any:
            return values.setdefault(id(item), Value(item)) if isinstance(item, Tensor) else item

        for function, arguments, made in self._operations:
            inputs = list(map(value_of, tensors_in(arguments)))
            marked = mapped(arguments, value_of)
            for slot, output in enumerate(tensors_in(made)):
                values[id(output)] = Value(output, function, marked, inputs, slot)
        return value_of(tensor)


def _as_computed(logits: Value, vocabulary: int) -> Value:
    """Goes back through reshaping and concatenation, to the logits of one call of the probe."""
    while logits.name in (*REARRANGEMENTS, "cat", "stack"):
        earlier = logits.inputs[0 if logits.name in REARRANGEMENTS else -1]
        if vocabulary not in earlier.tensor.shape:
            break
        logits = earlier
    return logits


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
