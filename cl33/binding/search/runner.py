"""Calls a foreign module on ids, and finds the logits in whatever it returns."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from cl33.binding.search.sites import Hook, Intercept, Site, tensors_in
from cl33.binding.search.trace import Trace
from cl33.errors import AuditError, first_line
from cl33.witness.code import Code


def sample_ids(rows: int, time: int, vocab_size: int, device: torch.device) -> Tensor:
    return torch.randint(vocab_size, (rows, time), generator=torch.Generator().manual_seed(0)).to(
        device
    )


class Runner:
    def __init__(self, module: nn.Module, code: Code, device: torch.device) -> None:
        self.module, self.code, self.device = module, code, device
        self.name = type(module).__name__
        # Some models give every position's logits only when they are also given targets.
        for self.arguments in (1, 2):
            try:
                self._inspect()
                return
            except AuditError as error:
                if self.arguments == 1:
                    problem = error
        raise problem

    def _inspect(self) -> None:
        ids = sample_ids(2, 5, 2, self.device)
        tables = [weight for weight in self.module.state_dict().values() if weight.ndim == 2]
        looked_up: list[Tensor] = []

        class Lookups(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
                held = list(tensors_in((args, kw)))
                if any(one.numel() == ids.numel() and not one.is_floating_point() for one in held):
                    looked_up.extend(
                        one for one in held if one.ndim == 2 and one.is_floating_point()
                    )
                return func(*args, **(kw or {}))

        with self.code.active(), Lookups():
            outputs = list(tensors_in(self._call(ids)))
        self.embedding = max(looked_up or tables, key=len)
        sizes = {
            slot: tensor.shape[2]
            for slot, tensor in enumerate(outputs)
            if tensor.ndim == 3 and tensor.shape[:2] == ids.shape and tensor.is_floating_point()
        }
        slots = [slot for slot, size in sizes.items() if size == len(self.embedding)] or list(sizes)
        if not slots:
            raise AuditError(
                f"{self.name}: forward(ids) returns no (rows, time, vocabulary) logits"
            )
        self.slot, self.vocab_size = slots[0], sizes[slots[0]]

    def _call(self, ids: Tensor, **keywords: Any) -> Any:
        try:
            return self.module(*[ids] * self.arguments, **keywords)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise AuditError(f"{self.name}: forward on {tuple(ids.shape)} ids: {cause}") from error

    def _logits(self, output: Any) -> Tensor:
        return list(tensors_in(output))[self.slot]

    def logits(self, ids: Tensor, **keywords: Any) -> Tensor:
        with self.code.active():
            return self._logits(self._call(ids.contiguous(), **keywords))

    def intercepted(self, ids: Tensor, intercept: Intercept) -> Tensor | None:
        """The logits, or None if a hook stopped the pass."""
        ids = ids.contiguous()
        with self.code.active():
            output = intercept.run(lambda: self._call(ids))
        return None if output is None else self._logits(output)

    def hooked(self, ids: Tensor, hooks: Iterable[tuple[Site, Hook]]) -> Tensor | None:
        """`intercepted`, where a hook that did not fire is an error."""
        hooks = list(hooks)
        intercept = Intercept(hooks)
        logits = self.intercepted(ids, intercept)
        if silent := [site for site, _ in hooks if site not in intercept.fired]:
            raise AuditError(f"{self.name}: on {tuple(ids.shape)} ids it never ran {silent[0]}")
        return logits

    def trace(self, ids: Tensor) -> tuple[Trace, Tensor]:
        trace = Trace(ids, str(self.code.folder))
        with self.code.active():
            return trace, self._logits(trace.record(lambda: self._call(ids)))

    def flags(self) -> list[str]:
        """The arguments of forward that are off by default."""
        parameters = inspect.signature(self.module.forward).parameters.values()
        return [parameter.name for parameter in parameters if parameter.default is False]
