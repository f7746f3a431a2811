"""Keeps a user's test from changing the model, or its cached results, for the tests after it."""

import zlib
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from cl33.errors import AuditError
from cl33.runtime.passes import Passes
from cl33.runtime.subject import Subject

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


class GuardedSubject:
    """Acts as its subject. While the model is changed, it measures anew and caches nothing."""

    def __init__(self, subject: Subject, before: dict[str, object] | None = None) -> None:
        self._subject, self._before = subject, before or _state(subject)

    def __getattr__(self, name: str) -> Any:
        subject = self._subject
        if (name == "passes" or callable(getattr(Subject, name, None))) and self._changes():
            weights = copy(subject.weights)  # It shares the loaded model.
            weights.settings = replace(weights.settings, resume=None)
            subject = Subject(Passes(weights), subject.rows)
        return getattr(subject, name)

    def on(self, rows: Any, caution: str = "") -> "GuardedSubject":
        return GuardedSubject(self._subject.on(rows, caution), self._before)

    def restore(self) -> None:
        """If the test has left a change, has the model loaded anew, and raises."""
        if changes := self._changes():
            self._subject.weights.unload()
            self._subject.passes.results.clear()
            for hooks, kept in zip(_GLOBAL_HOOKS, self._before["global hooks"], strict=True):  # type: ignore[call-overload]
                for key in hooks.keys() - kept:
                    del hooks[key]
            raise AuditError(f"the test left the model changed ({changes[0]}); undo it at its end")

    def _changes(self) -> list[str]:
        now = _state(self._subject)
        return [name for name in self._before | now if self._before.get(name) != now.get(name)]


def _state(subject: Subject) -> dict[str, object]:
    """Describes all that decides what the model and its probe compute, tensors by a checksum."""
    owners: dict[str, object] = {}
    with suppress(AuditError):  # Whoever needs a file that does not load is told so.
        owners["model"] = subject.weights.modules
        owners["probe"] = subject.probe
    state: dict[str, object] = {"global hooks": [set(hooks) for hooks in _GLOBAL_HOOKS]}
    for prefix, owner in owners.items():
        for name, module in (
            owner.named_modules(prefix=prefix) if isinstance(owner, nn.Module) else ()
        ):
            state[f"a hook on {name}"] = [[*getattr(module, hooks)] for hooks in _HOOKS]
            state[name] = id(module), module.training, vars(module).get("forward")
            for key, weight in module.named_parameters(name, recurse=False):
                data = weight.detach().cpu().flatten().view(torch.uint8).numpy()
                state[key] = zlib.crc32(data)
    return state
