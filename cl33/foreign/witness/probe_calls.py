"""Records the torch operations that lead to the logits which the readout script scores."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cl33.foreign.witness.observer import Observer
from cl33.foreign.witness.tensors import (
    REARRANGEMENTS,
    Stop,
    mapped,
    moved,
    name_of,
    tensors_in,
)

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
