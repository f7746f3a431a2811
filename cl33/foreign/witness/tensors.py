"""Small helpers for watching the torch operations of someone else's code."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "baddbmm", "einsum", "conv1d"}
# Operations that select, rearrange or convert values, and compute nothing.
REARRANGEMENTS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"),
    *("transpose", "permute", "movedim", "__get__", "__getitem__", "narrow", "split", "chunk"),
    *("unbind", "float", "double", "to", "cpu", "detach"),
}


class Stop(BaseException):
    """Ends a pass early. It is not an `Exception`, so that foreign code does not catch it."""


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", function))


def tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """Yields the tensors in nested containers and plain objects, but not those of a module."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | type | str):
        items: Iterable[Any]
        if isinstance(value, Mapping):
            items = value.values()
        elif isinstance(value, list | tuple):
            items = value
        elif dataclasses.is_dataclass(value):
            items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        else:
            items = getattr(value, "__dict__", {}).values()
        for item in items:
            yield from tensors_in(item, depth - 1)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to a value and, if that leaves a container as it is, to all inside it."""
    if (changed := change(value)) is not value:
        return changed
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), change))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(item, change) for item in value)
    if type(value) in (list, tuple, torch.Size):
        return (list if type(value) is list else tuple)(mapped(item, change) for item in value)
    if type(value) is dict:
        return {key: mapped(item, change) for key, item in value.items()}
    return value


def moved(value: Any, device: torch.device) -> Any:
    """Moves a recorded argument from the CPU, where scripts are watched, to another device."""
    if isinstance(value, Tensor):
        return value.to(device)
    is_device = isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu")
    return device if is_device else value
