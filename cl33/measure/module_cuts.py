"""Zeroes or averages the output of a named module, which any torch model has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from cl33.cuts import Cut
from cl33.errors import AuditError


class ModuleCuts:
    """`run` makes a native pass over one row of a slice, which has `rows` × `time` positions."""

    def __init__(self, root: nn.Module, run: Callable[[int], object], rows: int, time: int) -> None:
        self.root, self.run, self.rows, self.time = root, run, rows, time
        self._means: dict[str, Tensor] = {}

    @contextmanager
    def applied(self, cut: Cut) -> Iterator[None]:
        """The passes inside it are cut. If the cut changed nothing in them, that is an error."""
        value = self._mean(cut) if cut.edit == "mean" else torch.zeros(())
        changed = False

        def replace(output: Tensor) -> Tensor:
            nonlocal changed
            replaced = value.to(output).expand_as(output).clone()
            changed = changed or not torch.equal(replaced, output)
            return replaced

        with self._hooked(cut, replace):
            yield
        if not changed:
            raise AuditError(f"{cut.name}: changes nothing; the model may never call that module")

    def _mean(self, cut: Cut) -> Tensor:
        """Returns the mean of each feature over every position of the slice."""
        if cut.module in self._means:
            return self._means[cut.module]
        means = []

        def keep(output: Tensor) -> Tensor:
            by_position = output[0] if output.shape[:2] == (1, self.time) else output
            if len(by_position) != self.time:
                cause = f"its output, {[*output.shape]}, has no entry for each position"
                raise AuditError(f"{cut.name}: {cause}")
            means.append(by_position.double().mean(0))
            return output

        with self._hooked(cut, keep):
            for row in range(self.rows):
                self.run(row)
        return self._means.setdefault(cut.module, torch.stack(means or [torch.zeros(())]).mean(0))

    def _hooked(self, cut: Cut, change: Callable[[Tensor], Tensor]) -> Any:
        modules = dict(self.root.named_modules(remove_duplicate=False))
        if cut.module not in modules:
            near = ", ".join(get_close_matches(cut.module, modules, 3, 0))
            raise AuditError(f"{cut.name}: the model has no such module; the nearest are {near}")

        def hook(_: nn.Module, inputs: Any, output: Any) -> Any:
            # An attention returns its weights after its output.
            first = output[0] if type(output) is tuple else output
            if not (isinstance(first, Tensor) and first.is_floating_point()):
                raise AuditError(f"{cut.name}: that module returns no tensor of numbers")
            return (change(first), *output[1:]) if type(output) is tuple else change(first)

        return modules[cut.module].register_forward_hook(hook)
