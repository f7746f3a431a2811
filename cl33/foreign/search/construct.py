"""For code with no script: builds the module by trying its classes, and finds its own switch."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from cl33.bundle.checkpoints import NO_CONFIG, Checkpoint, load_strictly, without_initialising
from cl33.errors import AuditError, first_line
from cl33.foreign.search import Ambiguous
from cl33.foreign.search.runner import Runner, runner_of_forward, sample_ids
from cl33.foreign.witness.code import SCRIPTS, Code

_READERS = ("from_dict", "from_config")  # Usual names of a config's constructor.
_ANNOTATED = ""  # Marks a recipe whose config class is named in the model's signature.

Recipe = tuple[Callable[[], Any], set[str]]  # how to build, and the config keys that this uses
_OPERATORS = "(ops?|operators?|bs)"
_NAME = re.compile(
    rf"_?({_OPERATORS}_?(off|zero\w*)|(zero|ablate|kill|no|drop)_?{_OPERATORS})", re.I
)


def construct(code: Code, checkpoint: Checkpoint, device: torch.device) -> tuple[Runner, str]:
    """Returns the runnable model, and a sentence on how it was built."""

    def running(module: nn.Module, stored: Checkpoint) -> Runner:
        with code.active():
            load_strictly(module.float(), stored)
            return runner_of_forward(module.to(device), code, device)

    problems: list[str] = []
    classes = _classes(code)
    found: list[tuple[Runner, set[str]]] = []
    for kind in (one for one in classes if issubclass(one, nn.Module)):
        for build, keys in _recipes(kind, classes, checkpoint.config):
            try:
                with code.active(), without_initialising():
                    module = build()
                # Parts of the model can be built too, and are not worth a mention.
                forms = (checkpoint, checkpoint.without_wrapper())
                if fitting := [one for one in forms if module.state_dict().keys() & one.state]:
                    found.append((running(module, fitting[0]), keys))
                    break
            except AuditError as error:
                problems.append(str(error))
            except Exception as error:  # a wrong guess at a constructor fails in any way
                if "model" in kind.__name__.lower() or "lm" in kind.__name__.lower():
                    problems.append(f"{kind.__name__}: {type(error).__name__}: {first_line(error)}")
    if not found:
        causes = "; ".join(list(dict.fromkeys(problems))[:4]) or "none has its state dict's keys"
        cure = "" if checkpoint.config else f": {NO_CONFIG}"
        raise AuditError(f"no class in the bundle's code loads it{cure} ({causes})")

    runner, keys = found[0]
    ids = sample_ids(2, 9, runner.vocab_size, device)
    if any(not torch.equal(runner.logits(ids), other.logits(ids)) for other, _ in found[1:]):
        names = ", ".join(one.name for one, _ in found)
        raise Ambiguous(f"several classes load it and behave differently: {names}")
    unused = ", ".join(sorted(checkpoint.config.keys() - keys)) or "none"
    return runner, f"{runner.name}, the class that loads it strictly; unused config keys: {unused}"


def _classes(code: Code) -> list[type]:
    """Returns the bundle's classes.

    Scripts and files with no class are skipped, because importing them might start a job.
    """
    classes = []
    for name, syntax in code.syntax.items():
        if name in SCRIPTS or not any(isinstance(node, ast.ClassDef) for node in ast.walk(syntax)):
            continue
        module = code.load(name)  # If it fails, the checkpoint's own class may be the one lost.
        members = (member for member in vars(module).values() if isinstance(member, type))
        classes += [member for member in members if member.__module__ == module.__name__]
    return classes


def _recipes(kind: type, classes: list[type], config: dict[str, Any]) -> Iterator[Recipe]:
    """Yields ways to build a class. Those that use most of the config come first."""
    sections = {key: value for key, value in config.items() if isinstance(value, Mapping)}
    flat = {key: value for section in sections.values() for key, value in section.items()} | config
    parameters = list(_parameters(kind).values())
    recipes = []
    if keywords := _keywords(kind, flat):
        recipes.append((partial(kind, **keywords), set(keywords)))
    if parameters and parameters[0].name not in flat:
        for settings in (one for one in classes if not issubclass(one, nn.Module)):
            named = {_ANNOTATED} if settings.__name__ in str(parameters[0].annotation) else set()
            fields = _keywords(settings, flat)
            keys = {key for key in flat if key in fields or hasattr(settings, key)}
            makers = [
                partial(getattr(settings, name), config)
                for name in _READERS
                if hasattr(settings, name)
            ]
            makers += [partial(settings, **fields)] if fields else []
            for make in makers if keys else ():
                recipes.append((partial(lambda make: kind(make()), make), keys | named))
    yield from sorted(
        recipes, key=lambda recipe: (_ANNOTATED in recipe[1], len(recipe[1])), reverse=True
    )
    if parameters and parameters[0].name not in flat:
        yield partial(kind, config), set(config)
        yield partial(kind, SimpleNamespace(**flat)), set(config)


def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(kind).parameters
    except (TypeError, ValueError):
        return {}


def _keywords(kind: type, config: dict[str, Any]) -> dict[str, Any]:
    parameters = _parameters(kind)
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {key: value for key, value in config.items() if takes_any or key in parameters}


class Switch(NamedTuple):
    name: str
    logits: Callable[[Tensor], Tensor]  # with the switch on


def find_switch(runner: Runner) -> Switch | None:
    """A switch is an argument of the model's forward, or an attribute, that is off by default."""
    module, signature = runner.module, inspect.signature(runner.module.forward)
    flags = [name for name, one in signature.parameters.items() if one.default is False]
    flag = next(filter(_NAME.fullmatch, flags), "")
    attributes = [
        (part, name)
        for part in module.modules()
        for name, value in vars(part).items()
        if value is False and _NAME.fullmatch(name)
    ]

    def by_argument(ids: Tensor) -> Tensor:
        with patch.object(module, "forward", partial(module.forward, **{flag: True})):
            return runner.logits(ids)

    def by_attribute(ids: Tensor) -> Tensor:
        with patch.object(*attributes[0], True):
            return runner.logits(ids)

    if flag:
        return Switch(f"forward({flag}=True)", by_argument)
    return Switch(f"{attributes[0][1]} = True", by_attribute) if len(attributes) == 1 else None
