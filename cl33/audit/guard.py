"""Keeps a user's test apart from ours: it shares no cached result, and may leave no change."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from cl33.errors import AuditError
from cl33.measure.protocol import model_logits
from cl33.runtime.subject import Subject

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


@contextmanager
def unchanged(subject: Subject) -> Iterator[None]:
    """If the model is left changed, has it loaded anew, and raises."""
    hooks_before, output = [set(hooks) for hooks in _GLOBAL_HOOKS], _output(subject)
    before, buffers = _state(subject)
    yield
    now, buffers_now = _state(subject)
    changes = [name for name in before | now if before.get(name) != now.get(name)]
    # A buffer that has grown is a cache, such as a mask for longer rows.
    changes += [key[0] for key, one in buffers.items() if buffers_now.get(key, one) != one]
    for hooks, kept in zip(_GLOBAL_HOOKS, hooks_before, strict=True):
        for key in hooks.keys() - kept:
            changes.append("a global hook")
            del hooks[key]
    if not changes and not torch.allclose(output, _output(subject), 1e-5, 1e-5, equal_nan=True):
        changes.append("its output")
    if changes:
        subject.weights.unload()
        raise AuditError(f"the test left the model changed ({changes[0]}); undo it at its end")


def _output(subject: Subject) -> torch.Tensor:
    """The output for a few tokens shows a change that is in no tensor, such as a setting's."""
    with suppress(AuditError), torch.no_grad():
        model = subject.model
        ids = torch.arange(min(8, model.context), device=subject.device)[None] % model.vocab_size
        return model_logits(model, ids).features.cpu()
    return torch.zeros(())


def _state(subject: Subject) -> tuple[dict[str, object], dict[tuple[str, torch.Size], int]]:
    """Describes the modules, hooks and weights of the model and its probe, and their buffers."""
    owners: dict[str, object] = {}
    with suppress(AuditError):  # Whoever needs a file that does not load is told so.
        owners["model"] = subject.weights.modules
        owners["probe"] = subject.probe
    state: dict[str, object] = {}
    buffers: dict[tuple[str, torch.Size], int] = {}
    for prefix, owner in owners.items():
        if isinstance(owner, nn.Module):
            for name, module in owner.named_modules(prefix=prefix):
                state[f"a hook on {name}"] = [[*getattr(module, hooks)] for hooks in _HOOKS]
                state[name] = id(module), module.training, vars(module).get("forward")
            state |= {key: _checksum(one) for key, one in owner.named_parameters(prefix)}
            buffers |= {
                (key, one.shape): _checksum(one) for key, one in owner.named_buffers(prefix)
            }
    return state, buffers


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
