"""Spares the later passes over a batch from running the emitter's blocks again.

The model's own `forward` still runs. Only a block that the first pass showed to be sealed is
replayed, and only on equal arguments. Sealed means that nothing computed from its arguments left
the block except as its result, so skipping it hides no route round the record.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cl33.measure.logits import is_query

Forward = Callable[..., Any]
# Our own bookkeeping must stay unseen by the modes that count a foreign model's operations.
_unwatched = torch._C.DisableTorchFunction


class Replay:
    """Keeps what the blocks gave for one batch."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self.calls: dict[nn.Module, list[tuple[Any, Any]]] = {block: [] for block in blocks}
        self._is_inside = False

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.calls:
                wrapped = partial(self._call, block, block.forward)
                stack.enter_context(patch.object(block, "forward", wrapped))
            yield

    def _call(self, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        arguments = (args, tuple(kwargs.items()))
        if self._is_inside or not _is_plain(arguments):
            return forward(*args, **kwargs)
        for kept, result in self.calls[block]:
            if _equal(kept, arguments):
                return _copied(result)
        self._is_inside = True
        try:
            result, is_sealed = _watched(forward, arguments)
        finally:
            self._is_inside = False
        if is_sealed:
            self.calls[block].append(_copied((arguments, result)))
        return result


def _watched(forward: Forward, arguments: Any) -> tuple[Any, bool]:
    """Makes a call, and returns its result and whether it was sealed."""
    # Aliases go in and come out, so any tensor of the call that is still alive has escaped.
    given = _aliased(arguments)
    with _Escapes(given) as escapes:
        result = forward(*given[0], **dict(given[1]))
    if not _is_plain(result):
        return result, False
    result = _aliased(result)
    del given
    return result, not escapes.found() and _storages(result).isdisjoint(_storages(arguments))


class _Escapes(TorchFunctionMode):
    """Follows every tensor that is computed from the given ones."""

    def __init__(self, given: Any) -> None:
        super().__init__()
        self.derived = weakref.WeakValueDictionary({id(one): one for one in _tensors(given)})
        with _unwatched():
            self.versions = [(one.detach(), one._version) for one in _tensors(given)]
        self.leaked = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = _tensors((args, kwargs))
        others = [one for one in tensors if id(one) not in self.derived]
        if len(others) == len(tensors) or is_query(func):
            return func(*args, **(kwargs or {}))
        with _unwatched():
            self.versions += [(one, one._version) for one in others if not one.is_inference()]
        made = _tensors(result := func(*args, **(kwargs or {})))
        self.derived.update({id(one): one for one in made})
        self.leaked |= not made
        return result

    def found(self) -> bool:
        """Whether a value went to Python, into an older tensor, or into one that is still alive."""
        with _unwatched():
            overwritten = any(one._version != version for one, version in self.versions)
        return self.leaked or overwritten or bool(self.derived)


def _tensors(value: Any) -> list[Tensor]:
    return [one for one in tree_leaves(value) if isinstance(one, Tensor)]


def _storages(value: Any) -> set[int]:
    with _unwatched():
        return {one.untyped_storage().data_ptr() for one in _tensors(value)}


def _is_plain(value: Any) -> bool:
    """Whether it is only ordinary tensors and values that cannot be changed."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    if type(value) is Tensor:
        with _unwatched():
            return value.layout == torch.strided and not (value.is_nested or value.is_inference())
    return isinstance(value, bool | int | float | str | None)


def _aliased(value: Any) -> Any:
    with _unwatched():
        aliases = {id(one): one.detach() for one in _tensors(value)}
    return tree_map_only(Tensor, lambda one: aliases[id(one)], value)


def _copied(value: Any) -> Any:
    with _unwatched():
        return tree_map_only(Tensor, torch.clone, value)


def _equal(kept: Any, given: Any) -> bool:
    if type(kept) is not type(given):
        return False
    if isinstance(kept, tuple):
        return len(kept) == len(given) and all(map(_equal, kept, given))
    if isinstance(kept, Tensor):
        with _unwatched():
            alike = (kept.dtype, kept.device) == (given.dtype, given.device)
            return alike and torch.equal(kept, given)
    return bool(kept == given)
