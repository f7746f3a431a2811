"""Addresses for the tensors inside someone else's forward pass, and a way to act at them."""

import dataclasses
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import cl33

_NOT_THEIRS = tuple(
    str(Path(package.__file__ or "").parent / "_")[:-1] for package in (torch, cl33)
)

Place = tuple[str, tuple[tuple[str, int], ...]]  # an operation's name, and the lines that led to it
Hook = Callable[[Tensor], None]


class Site(NamedTuple):
    """One tensor of one operation. It names no class or variable, and holds at any input size."""

    place: Place
    occurrence: int
    is_input: bool
    slot: int

    def __str__(self) -> str:
        operation, lines = self.place
        where = " from ".join(f"{Path(file).name}:{line}" for file, line in lines[:2])
        call = f" (call {self.occurrence})" if self.occurrence > 1 else ""
        output = f" (tensor {self.slot + 1})" if self.slot else ""
        return "the input of " * self.is_input + f"{operation.strip('_')} at {where}{call}{output}"


class Stop(BaseException):
    """Ends a pass early. Not an Exception, which the code that it passes through might catch."""


def tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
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


class Calls(TorchFunctionMode):
    """Numbers the operations of one pass."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Place] = Counter()
        self.root: FrameType | None = None

    def run(self, function: Callable[[], Any]) -> Any:
        """The function's result, or None if a hook stopped it."""
        self.root = sys._getframe()
        try:
            with self:
                return function()
        except Stop:
            return None
        finally:
            self.root = None

    def next_call(self, name: str) -> tuple[Place, int]:
        lines = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self.root:
            if not frame.f_code.co_filename.startswith(_NOT_THEIRS):
                lines.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        place = (name, tuple(lines))
        self.counts[place] += 1
        return place, self.counts[place]


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", function))


def call_cleanly(function: Any, args: Any, kwargs: Any) -> Any:
    """Uninitialised memory would differ from pass to pass, and look like an effect."""
    result = function(*args, **kwargs)
    return result.zero_() if name_of(function) in ("empty", "empty_like", "new_empty") else result


class Intercept(Calls):
    """Calls each hook on its site's tensor. A hook edits in place, so that every view sees it."""

    def __init__(self, hooks: Iterable[tuple[Site, Hook]]) -> None:
        super().__init__()
        self.hooks: dict[tuple[Place, int], list[tuple[Site, Hook]]] = defaultdict(list)
        for site, hook in hooks:
            self.hooks[site.place, site.occurrence].append((site, hook))
        self.names = {place[0] for place, _ in self.hooks}
        self.fired: set[Site] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        hooks = self.hooks.get(self.next_call(name), []) if name in self.names else []
        self._fire(hooks, True, (args, kwargs))
        result = call_cleanly(func, args, kwargs)
        self._fire(hooks, False, result)
        return result

    def _fire(self, hooks: list[tuple[Site, Hook]], is_input: bool, holder: Any) -> None:
        for site, hook in hooks:
            if site.is_input == is_input:
                for tensor in list(tensors_in(holder))[site.slot : site.slot + 1]:
                    self.fired.add(site)
                    hook(tensor)


class Axes(NamedTuple):
    """Where a tensor keeps its rows and its positions. Equal axes mean that they share one."""

    row: int
    time: int

    @classmethod
    def find(cls, shape: torch.Size, rows: int, time: int) -> "Axes | None":
        """For prime sizes. None for one step of a loop, or for scores with two time axes."""
        timed = [axis for axis, size in enumerate(shape) if size and size % time == 0]
        if len(timed) != 1 or shape[timed[0]] % time**2 == 0:
            return None
        if shape[timed[0]] % (rows * time) == 0:
            return cls(timed[0], timed[0])
        rowed = [axis for axis, size in enumerate(shape) if size and size % rows == 0]
        if not rowed or shape[timed[0]] != time:
            return None
        return cls(min(rowed, key=lambda axis: shape[axis] != rows), timed[0])

    def view(self, tensor: Tensor, rows: int, time: int) -> Tensor:
        """(rows, time, ...), sharing the tensor's memory."""
        if self.row == self.time:
            return tensor.movedim(self.row, 0).unflatten(0, (rows, time, -1))
        return tensor.movedim((self.row, self.time), (0, 1)).unflatten(0, (rows, -1)).movedim(1, 2)
