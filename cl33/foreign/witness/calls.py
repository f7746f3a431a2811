"""Records the calls that a script makes to get from ids to logits, so they can be replayed.

A step is an outermost call that receives the batch's ids or an earlier step's result: a function of
the script, a method of the model, or one torch operation. Nothing inside a step is recorded, so a
replay runs the author's own code.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from cl33.foreign.witness.observer import LOSS_OPERATIONS, MODULE_CALL, Batch, Observer
from cl33.foreign.witness.tensors import Stop, mapped, moved, name_of, tensors_in

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE
# If the first size passed to one of these equals the batch size, it is replayed as the batch size.
_SHAPING = {"view", "reshape", "expand", "zeros", "ones", "full", "new_zeros", "new_ones"}


@dataclass(frozen=True)
class Variable:
    """An argument that depends on the batch. `value` takes the ids and the steps' results."""

    name: str
    value: Callable[[Tensor, dict["Step", Any]], Any]
    source: "Step | None" = None

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False)
class Step:
    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    sources: set["Step"] = field(default_factory=set)

    def __str__(self) -> str:
        def brief(value: Any) -> str:
            plain = isinstance(value, Variable | bool | int | float | str | slice | None)
            return repr(value) if plain else f"<{type(value).__name__}>"

        hidden = self.kwargs if self.name in LOSS_OPERATIONS else ("self", "nonlocal")
        named = (f"{key}={brief(one)}" for key, one in self.kwargs.items() if key not in hidden)
        return f"{self.name}({', '.join([*map(brief, self.args), *named])})"


def replay(steps: list[Step], ids: Tensor) -> None:
    """Makes the calls on other ids. The caller takes the logits where the script scores them."""
    results: dict[Step, Any] = {}

    def filled(value: Any) -> Any:
        return (
            value.value(ids, results) if isinstance(value, Variable) else moved(value, ids.device)
        )

    for step in steps:
        results[step] = step.function(*mapped(step.args, filled), **mapped(step.kwargs, filled))


class CallRecorder(Observer):
    """Stops the script as it computes its `condition`-th distinct losses for `target`.

    The model is then as the script had it for that pass, and not as its ops-off left it.
    """

    def __init__(self, ids: Tensor, target: Batch, condition: int, code_folder: str) -> None:
        super().__init__(ids)
        self.target, self.condition, self.code_folder = target, condition, code_folder
        self.steps: list[Step] = []
        self.modules: list[nn.Module] | None = None  # It is None until weights are read.
        self.stopped, self._profiler = False, sys.getprofile()
        self._pass_start = 0  # the first step after the last losses
        self._made: dict[int, tuple[Any, Variable]] = {}  # by id; it also keeps the object alive
        self._open: FrameType | None = None
        self._preparing: tuple[FrameType, Step] | None = None

    def programs(self) -> list[list[Step]]:
        """Returns two step lists: those that the logits depend on, then those plus nearby calls.

        A nearby call receives no tensor but may matter, for example by resetting a memory.
        """
        programs = []
        for needed in (set(self.steps[-1:]), set(self.steps[self._pass_start :])):
            for step in reversed(self.steps):
                needed |= step.sources if step in needed else set()
            programs.append([step for step in self.steps if step in needed])
        return programs[: 1 if programs[0] == programs[1] else 2]

    def __exit__(self, *ending: Any) -> None:
        sys.setprofile(self._profiler)
        super().__exit__(*ending)

    def on_load(self, module: nn.Module | None) -> None:
        """Recording starts once the weights are in, so no step builds or loads the model."""
        module, known = getattr(module, "_orig_mod", module), self.modules or []
        if module is not None:
            if any(module in one.modules() for one in known):
                return
            known = [one for one in known if one not in module.modules()] + [module]
        self.modules = known
        self.steps, self._made, self._open, self._preparing = [], {}, None, None
        sys.setprofile(self._on_python_call)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step = None
        if self.modules is not None and self._open is None:
            name = name_of(func)
            step = self._step(name, func, args, kwargs or {}, takes_rows=name in _SHAPING)
            self.steps += filter(None, [step])
        result = super().__torch_function__(func, types, args, kwargs)
        if step:
            self._note_result(step, result)
        return result

    def on_scored(self, logits: Tensor, places: Tensor, given: Tensor) -> None:
        rows, length = list(self.target.rows), min(self.target.length, self.ids.shape[1] - 2)
        if (self.distinct[rows, :length] > self.condition).all():
            self.stopped = True
            raise Stop
        if len(self._waiting) <= len(rows):  # The pass is over.
            self._pass_start = len(self.steps) - (self._open is not None)

    def _on_python_call(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame is self._open:
            self._open = None
            self._note_result(self.steps[-1], result)
        elif event == "return" and self._preparing and frame is self._preparing[0]:
            self.steps.append(self._preparing[1])
            self._note_result(self._preparing[1], result)
        elif event == "call" and self._open is None and not self.stopped:
            code = frame.f_code
            theirs = code.co_filename.startswith(self.code_folder) or code is MODULE_CALL
            if theirs and code.co_name.isidentifier() and not code.co_flags & _RESUMABLE:
                with torch._C.DisableTorchFunction():
                    self._enter(frame)

    def _enter(self, frame: FrameType) -> None:
        name, function, args, kwargs = _call_of(frame)
        if step := self._step(name, function, args, kwargs):
            self._open = frame
            self.steps.append(step)
        elif self._preparing is None and name.rpartition(".")[2] != "__init__":
            given = [*args, *kwargs.values()]
            is_method = "self" in kwargs or (given and isinstance(given[0], nn.Module))
            if is_method and not list(tensors_in(given[1:])):
                step = self._step(name, function, args, kwargs, takes_rows=True, always=True)
                self._preparing = (frame, step) if step else None

    def _step(
        self,
        name: str,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        takes_rows: bool = False,
        always: bool = False,
    ) -> Step | None:
        """Returns the call with its variables marked, if it depends on the target batch."""
        rows, time = len(self.target.rows), self.target.length
        used: list[Variable] = []

        def marked(value: Any) -> Any:
            nonlocal takes_rows
            variable = self._made.get(id(value), (None, None))[1]
            if isinstance(value, Tensor):
                variable = self._as_tokens(value) or variable
            elif type(value) is int:
                if value == time:
                    variable = Variable("time", lambda ids, _: ids.shape[1])
                elif takes_rows and value == rows:
                    variable = Variable("rows", lambda ids, _: len(ids))
                if takes_rows and value == rows * time:
                    variable = Variable("positions", lambda ids, _: ids.numel())
                takes_rows = False
            used.extend(filter(None, [variable]))
            return variable or value

        step = Step(name, function, mapped(args, marked), mapped(kwargs, marked))
        step.sources = {variable.source for variable in used if variable.source}
        is_operation = not isinstance(function, FunctionType | _Closure | nn.Module)
        starts = {"ids", "time", "positions"} if is_operation else {"ids"}
        if not (always or step.sources or any(variable.name in starts for variable in used)):
            return None
        self._preparing = None
        return step

    def _as_tokens(self, tensor: Tensor) -> Variable | None:
        """Recognises the batch's ids, targets and mask by value, however the script made them."""
        if tensor.shape == (len(self.target.rows), self.target.length) and (tensor == 1).all():
            return Variable("mask", lambda ids, _: torch.ones_like(ids, dtype=tensor.dtype))
        if tensor.dtype not in (torch.int64, torch.int32):
            return None
        whole, dtype = self.ids[list(self.target.rows), :-1].to(tensor.device), tensor.dtype
        if tensor.equal(whole[:, : self.target.length].to(dtype)):
            return Variable("ids", lambda ids, _: ids.to(dtype))
        # A replay has no real targets, so the last one of each row is a placeholder.
        targets = whole[:, 1 : self.target.length + 1].to(dtype)
        if tensor.equal(targets):
            return Variable("targets", lambda ids, _: ids.roll(-1, 1).to(dtype))
        if tensor.equal(targets.flatten()):
            return Variable("targets", lambda ids, _: ids.roll(-1, 1).flatten().to(dtype))
        return None

    def _note_result(self, step: Step, result: Any) -> None:
        def part(slot: int) -> Variable:
            return Variable("…", lambda _, results: list(tensors_in(results[step]))[slot], step)

        self._preparing = None
        if isinstance(result, nn.Module) or not (tensors := list(tensors_in(result))):
            return
        self._made[id(result)] = result, Variable("…", lambda _, results: results[step], step)
        self._made |= {id(tensor): (tensor, part(slot)) for slot, tensor in enumerate(tensors)}


class _Closure:
    """A nested function. What it takes from its surroundings is passed as one more argument."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.code, self.namespace = code, namespace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cells = tuple(map(CellType, kwargs.pop("nonlocal")))
        return FunctionType(self.code, self.namespace, closure=cells)(*args, **kwargs)


def _call_of(frame: FrameType) -> tuple[str, Callable[..., Any], list[Any], dict[str, Any]]:
    """Rebuilds a call that has just begun: its name, its function and all its arguments."""
    code, values = frame.f_code, frame.f_locals
    names, rest, keywords = inspect.getargs(code)
    if code is MODULE_CALL:
        module = values["self"]
        return type(module).__name__, module, list(values["args"]), dict(values["kwargs"])
    by_position = code.co_argcount if rest else code.co_posonlyargcount
    args = [*(values[name] for name in names[:by_position]), *(values[rest] if rest else ())]
    kwargs = {name: values[name] for name in names[by_position:]}
    kwargs |= values[keywords] if keywords else {}
    if not code.co_freevars:
        return code.co_qualname, FunctionType(code, frame.f_globals), args, kwargs
    kwargs["nonlocal"] = [values.get(name) for name in code.co_freevars]
    return code.co_qualname, _Closure(code, frame.f_globals), args, kwargs
