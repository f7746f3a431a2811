"""Replaces the output of a named module with zeros or with its mean, through a forward hook."""

from collections import defaultdict
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.hooks import RemovableHandle

from cl33.cuts import Cut
from cl33.errors import AuditError


class ModuleCuts:
    """`run(row)` is a native pass over one row of the slice. It is used to compute means."""

    def __init__(self, root: nn.Module, run: Callable[[int], object], rows: int, time: int) -> None:
        self.root, self.run, self.rows, self.time = root, run, rows, time
        self._means: dict[str, dict[int, Tensor]] = {}

    def applied(self, cut: Cut) -> RemovableHandle:
        """Returns a context manager, inside which every pass is cut."""
        if cut.edit == "zero":
            return self._hooked(cut, lambda _, output: output.new_zeros(output.shape))
        if cut.module not in self._means:
            self._means[cut.module] = self._mean(cut)
        means = self._means[cut.module]
        return self._hooked(cut, lambda slot, output: output.clone().copy_(means[slot]))

    def _mean(self, cut: Cut) -> dict[int, Tensor]:
        """Averages each tensor that the module returns over every position of the slice."""
        means: dict[int, list[Tensor]] = defaultdict(list)

        def keep(slot: int, output: Tensor) -> Tensor:
            if not output.is_floating_point():
                raise AuditError(f"{cut.name}: that module returns integers, which have no mean")
            by_position = output[0] if output.shape[:2] == (1, self.time) else output
            if by_position.shape[:1] != (self.time,):
                if not slot:
                    cause = f"its output, {[*output.shape]}, has no entry for each position"
                    raise AuditError(f"{cut.name}: {cause}")
                # An extra output, such as attention weights, gets one mean for all its entries.
                by_position = output.flatten()
            means[slot].append(by_position.double().mean(0))
            return output

        with self._hooked(cut, keep):
            for row in range(self.rows):
                self.run(row)
        return {slot: sum(some[1:], some[0]) / len(some) for slot, some in means.items()}

    def _hooked(self, cut: Cut, change: Callable[[int, Tensor], Tensor]) -> RemovableHandle:
        """Calls `change` on each tensor that the module returns, with its index among them."""
        modules = dict(self.root.named_modules(remove_duplicate=False))
        if cut.module not in modules:
            near = ", ".join(get_close_matches(cut.module, modules, 3, 0))
            raise AuditError(f"{cut.name}: the model has no such module; the nearest are {near}")

        def changed(slot: int, part: Any) -> Any:
            if not isinstance(part, Tensor | None):
                kind = type(part).__name__
                raise AuditError(f"{cut.name}: cannot cut the {kind} that the module returns")
            return None if part is None else change(slot, part)

        def hook(_: nn.Module, inputs: Any, output: Any) -> Any:
            parts, structure = tree_flatten(output)
            return tree_unflatten([changed(*part) for part in enumerate(parts)], structure)

        return modules[cut.module].register_forward_hook(hook)
