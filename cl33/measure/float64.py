"""Runs any model in float64, to tell rounding from a real change."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER.get(value.dtype, value.dtype))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class in_float64(TorchDispatchMode):
    """Casts each operation's inputs and outputs to float64.

    It is a dispatch mode because `model.double()` misses constants and calls of `.float()`.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Views and in-place writes must reach the real tensor, or a leak through it would be lost.
        if func.is_view or func._schema.is_mutable:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map(_widened, (args, kwargs or {}))
        return tree_map(_widened, func(*args, **kwargs))
