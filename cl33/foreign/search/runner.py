"""Runs a foreign model on ids: plainly, with hooks at some of its tensors, or under a trace."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from cl33.errors import AuditError, first_line
from cl33.foreign.search.sites import Calls, Hook, Intercept, Site
from cl33.foreign.search.trace import Trace
from cl33.foreign.witness.code import Code
from cl33.foreign.witness.tensors import tensors_in


def sample_ids(rows: int, time: int, vocab_size: int, device: torch.device) -> Tensor:
    ids = torch.randint(vocab_size, (rows, time), generator=torch.Generator().manual_seed(0))
    return ids.to(device)


class Runner:
    """`call` takes ids, (rows, time), to logits, (rows, time, vocabulary)."""

    def __init__(
        self, module: nn.Module, code: Code, call: Callable[[Tensor], Tensor], embedding: Tensor
    ) -> None:
        self.module, self.code, self.call, self.embedding = module, code, call, embedding
        self.name, self.device = type(module).__name__, embedding.device
        self.vocab_size = self.logits(sample_ids(2, 9, 2, self.device)).shape[-1]

    def _call(self, ids: Tensor) -> Tensor:
        try:
            return self.call(ids)
        except (AuditError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise AuditError(f"{self.name}: a pass on {tuple(ids.shape)} ids: {cause}") from error

    def logits(self, ids: Tensor) -> Tensor:
        with self.code.active():
            return self._call(ids.contiguous()).float()

    def watched(self, ids: Tensor, watcher: Calls) -> Tensor | None:
        """Returns the logits, or None if the watcher stopped the pass."""
        ids = ids.contiguous()
        with self.code.active():
            logits = watcher.run(lambda: self._call(ids))
        return None if logits is None else logits.float()

    def hooked(
        self,
        ids: Tensor,
        hooks: Iterable[tuple[Site, Hook]],
        optional: Iterable[tuple[Site, Hook]] = (),
    ) -> Tensor | None:
        """Like `watched`. It is an error if the pass never reaches one of `hooks`."""
        hooks = list(hooks)
        intercept = Intercept([*optional, *hooks])
        logits = self.watched(ids, intercept)
        if silent := [site for site, _ in hooks if site not in intercept.fired]:
            raise AuditError(f"{self.name}: on {tuple(ids.shape)} ids it never ran {silent[0]}")
        return logits

    def trace(self, ids: Tensor) -> tuple[Trace, Tensor]:
        trace = Trace(ids, str(self.code.folder))
        with self.code.active():
            return trace, trace.record(lambda: self._call(ids))


def runner_of_forward(module: nn.Module, code: Code, device: torch.device) -> Runner:
    """For code with no script: calls the module itself, and finds the logits in its output."""
    ids = sample_ids(2, 5, 2, device)
    tables = [weight for weight in module.state_dict().values() if weight.ndim == 2]
    looked_up: list[Tensor] = []

    class Lookups(torch.overrides.TorchFunctionMode):
        """Finds the embedding table, which may be indexed without an `nn.Embedding`."""

        def __torch_function__(self, func: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
            held = list(tensors_in((args, kw)))
            if any(one.numel() == ids.numel() and not one.is_floating_point() for one in held):
                looked_up.extend(one for one in held if one.ndim == 2 and one.is_floating_point())
            return func(*args, **(kw or {}))

    def outputs(ids: Tensor) -> list[Tensor]:
        return list(tensors_in(module(*[ids] * arguments)))

    causes = []
    # Some models give every position's logits only when they are also given targets.
    for arguments in (1, 2):  # noqa: B007
        try:
            with Lookups():
                sizes = {
                    slot: tensor.shape[2]
                    for slot, tensor in enumerate(outputs(ids))
                    if tensor.ndim == 3 and tensor.shape[:2] == ids.shape
                    if tensor.is_floating_point()
                }
        except Exception as error:
            causes.append(f"raises {type(error).__name__}: {first_line(error)}")
            continue
        if sizes:
            break
        causes.append("returns no (rows, time, vocabulary) logits")
    else:
        raise AuditError(f"{type(module).__name__}: forward(ids) {causes[0]}")
    embedding = max(looked_up or tables, key=len)
    slot = next((slot for slot, size in sizes.items() if size == len(embedding)), min(sizes))
    return Runner(module, code, lambda ids: outputs(ids)[slot], embedding)
