"""The release's own ops-off switch, if its model has one that says so by name."""

import re
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

from torch import Tensor

from cl33.binding.search.runner import Runner

_OPERATORS = "(ops?|operators?|bs)"
_NAME = re.compile(
    rf"_?({_OPERATORS}_?(off|zero\w*)|(zero|ablate|kill|no|drop)_?{_OPERATORS})", re.I
)


class Switch(NamedTuple):
    name: str
    logits: Callable[[Tensor], Tensor]  # with the switch on


def find_switch(runner: Runner) -> Switch | None:
    for flag in filter(_NAME.fullmatch, runner.flags()):
        return Switch(f"forward({flag}=True)", lambda ids: runner.logits(ids, **{flag: True}))  # noqa: B023
    attributes = [
        (module, name)
        for module in runner.module.modules()
        for name, value in vars(module).items()
        if value is False and _NAME.fullmatch(name)
    ]
    if len(attributes) != 1:
        return None

    def switched(ids: Tensor) -> Tensor:
        with patch.object(*attributes[0], True):
            return runner.logits(ids)

    return Switch(f"{attributes[0][1]} = True", switched)
