"""Finds the model's own ops-off switch, if it has one that says so by name."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from torch import Tensor

from cl33.foreign.search.runner import Runner

_OPERATORS = "(ops?|operators?|bs)"
_NAME = re.compile(
    rf"_?({_OPERATORS}_?(off|zero\w*)|(zero|ablate|kill|no|drop)_?{_OPERATORS})", re.I
)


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
