"""Names the intermediate tensors of a foreign forward pass, and runs hooks on them."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import cl33
from cl33.foreign.witness.tensors import Stop, name_of, tensors_in

_NOT_THEIRS = tuple(
    str(Path(package.__file__ or "").parent / "_")[:-1] for package in (torch, cl33)
)

# An operation's name, and the file, line and function of each call that led to it.
Place = tuple[str, tuple[tuple[str, int, str], ...]]
Hook = Callable[[Tensor], None]


class Site(NamedTuple):
    """An input or output of one torch call, identified by its call stack and call count."""

    place: Place
    occurrence: int
    is_input: bool
    slot: int

    def __str__(self) -> str:
        operation, lines = self.place
        where = " from ".join(f"{Path(file).name}:{line}" for file, line, _ in lines[:2])
        call = f" (call {self.occurrence})" if self.occurrence > 1 else ""
        output = f" (tensor {self.slot + 1})" if self.slot else ""
        return (
            "the input of " * self.is_input
            + f"{operation.strip('_')} at {where or 'the script'}{call}{output}"
        )


class Calls(TorchFunctionMode):
    """Counts the torch calls at each call stack during one forward pass.

    It is a function mode because the record need not be any module's output, so module hooks could
    miss it.
    """

    ends_with: type[BaseException] = Stop

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Place] = Counter()
        self.root: FrameType | None = None

    def run(self, function: Callable[[], Any]) -> Any:
        """Returns the function's result, or None if it was stopped early."""
        self.root = sys._getframe()
        try:
            with self:
                return function()
        except self.ends_with:
            return None
        finally:
            self.root = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.next_call(name_of(func))
        return func(*args, **(kwargs or {}))

    def next_call(self, name: str) -> tuple[Place, int]:
        lines = []
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self.root:
            if not frame.f_code.co_filename.startswith(_NOT_THEIRS):
                lines.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname))
            frame = frame.f_back
        place = (name, tuple(lines))
        self.counts[place] += 1
        return place, self.counts[place]


def call_cleanly(function: Any, args: Any, kwargs: Any) -> Any:
    """Zeroes uninitialised memory, which would differ between passes and look like an effect."""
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
    """The batch and time axes of a tensor. They are equal if the two are flattened together."""

    row: int
    time: int

    @classmethod
    def find(cls, shape: torch.Size, rows: int, time: int) -> "Axes | None":
        """Finds them by their prime sizes. Returns None unless exactly one axis is time."""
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
        """Returns the tensor as (rows, time, ...), in the same memory."""
        if self.row == self.time:
            return tensor.movedim(self.row, 0).unflatten(0, (rows, time, -1))
        return tensor.movedim((self.row, self.time), (0, 1)).unflatten(0, (rows, -1)).movedim(1, 2)
