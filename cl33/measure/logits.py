"""Gets a model's logits as the inputs of its LM head, so that they are never held in full.

A forward pass nearly always ends in one matmul with a vocabulary-sized matrix. That matmul is
intercepted, and later run a tile at a time. If the model does anything else with its logits, it is
run at once, so the result is always that of the model's own code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from cl33.measure.tiles import AffineHead, Scan, columns, scan_vocabulary

# Two sets of logits are compared in chunks of this many positions.
COMPARED_POSITIONS = 128
_PRODUCTS = {"matmul", "__matmul__", "mm"}
_PROPERTIES = {
    "shape",
    "ndim",
    "dtype",
    "device",
    "is_cuda",
    "is_cpu",
    "is_nested",
    "requires_grad",
}
_QUERIES = {"size", "dim", "numel", "__len__", "is_floating_point"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "unsqueeze", "float", "to", "detach"}


@dataclass(frozen=True)
class Logits:
    """Stands for `features @ weight.T + bias`. With no weight, the features are the logits."""

    features: Tensor  # (rows × time, width)
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def vocab_size(self) -> int:
        return self.features.shape[1] if self.weight is None else len(self.weight)

    @property
    def head(self) -> Callable[..., Tensor]:
        """Maps features, and optionally a slice of the vocabulary, to logits."""
        return columns if self.weight is None else AffineHead(self.weight, self.bias)

    def scan(self, targets: Tensor, top: int = 0) -> Scan:
        return scan_vocabulary(self.head, self.features, targets.flatten(), self.vocab_size, top)

    def losses(self, targets: Tensor) -> Tensor:
        """Returns the cross-entropy of each target in float64 nats, in the shape of `targets`."""
        return self.scan(targets).losses.view_as(targets)

    def gaps(self, other: "Logits", among: Tensor | None = None, odds: bool = False) -> Tensor:
        """Returns the largest change in any logit at each position, (rows × time,).

        With `odds` it is the largest change in the log-odds of any two tokens, which ignores a
        shift of all logits, as the probabilities do. Positions outside `among` count as 0, and so
        does a padding logit that is −∞ on both sides.
        """
        gaps = torch.zeros(len(self.features), device=self.features.device)
        due = torch.ones_like(gaps, dtype=torch.bool) if among is None else among.flatten()
        if self.weight is not None and self._has_head_of(other):
            due = due & (self.features - other.features != 0).any(1)  # A NaN is not 0 either.
        for some in due.nonzero()[:, 0].split(COMPARED_POSITIONS) if due.any() else ():
            ours, theirs = self.head(self.features[some]), other.head(other.features[some])
            change, padding = ours - theirs, ours.isneginf() & theirs.isneginf()
            if odds:
                change -= change.masked_fill(padding, torch.inf).amin(1, keepdim=True)
            gaps[some] = change.abs_().masked_fill_(padding, 0).amax(1).float()
        return gaps

    def _has_head_of(self, other: "Logits") -> bool:
        ours, theirs = self.weight, other.weight
        if ours is None or theirs is None or not (ours is theirs or ours.equal(theirs)):
            return False
        zeros = ours.new_zeros(len(ours))
        return torch.equal(*(zeros if one is None else one for one in (self.bias, other.bias)))


def logits_of(run: Callable[[], Tensor], positions: int, vocab_size: int) -> Logits:
    """Calls `run`, a forward pass that returns `positions` × `vocab_size` logits."""
    with _DeferredHead(positions, vocab_size) as mode:
        result = run()
    if id(result) in mode.placeholders and mode.made is None and mode.deferred:
        return mode.deferred
    if mode.deferred and mode.made is None:
        # Code that bypasses the mode, such as TorchScript, may have read the placeholder.
        return Logits(run().flatten(0, -2))
    return Logits(mode.real(result).flatten(0, -2))


class _DeferredHead(TorchFunctionMode):
    """Skips the LM head's matmul and returns a placeholder, which may be reshaped but not read.

    It is a function mode because a foreign model's head need not be a module that could be hooked.
    """

    def __init__(self, positions: int, vocab_size: int) -> None:
        super().__init__()
        self.positions, self.vocab_size = positions, vocab_size
        self.deferred: Logits | None = None
        self.made: Tensor | None = None
        self.placeholders: dict[int, Tensor] = {}  # The first one and its reshapes, by their ids.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.deferred is None:
            if not kwargs and (head := self._head_in(func, args)):
                self.deferred = head
                nothing = args[0].new_full((), torch.nan)
                return self._kept(nothing.expand(*args[0].shape[:-1], self.vocab_size))
            return func(*args, **kwargs)
        if self.made is None and args and id(args[0]) in self.placeholders:
            name = getattr(func, "__name__", "")
            if _is_query(func):
                return func(*args, **kwargs)
            if name == "contiguous" or (name == "__getitem__" and _takes_all(args[1])):
                return args[0]
            if name in _RESHAPES and self._is_reshape(view := func(*args, **kwargs), args[0]):
                return self._kept(view)
        args, kwargs = tree_map_only(Tensor, self.real, (args, kwargs))
        return func(*args, **kwargs)

    def real(self, tensor: Tensor) -> Tensor:
        """Replaces a placeholder by the real logits, computing them on first use."""
        if self.deferred is None or id(tensor) not in self.placeholders:
            return tensor
        if self.made is None:
            self.made = self.deferred.head(self.deferred.features)
        return self.made.view(tensor.shape)

    def _kept(self, placeholder: Tensor) -> Tensor:
        self.placeholders[id(placeholder)] = placeholder
        return placeholder

    def _is_reshape(self, view: Tensor, given: Tensor) -> bool:
        same_kind = (view.dtype, view.device) == (given.dtype, given.device)
        return same_kind and view.shape[-1:] == (self.vocab_size,)

    def _head_in(self, func: Any, args: Any) -> Logits | None:
        if func is F.linear:
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        elif getattr(func, "__name__", "") in _PRODUCTS and args[1].ndim == 2:
            x, weight, bias = args[0], args[1].T, None
        else:
            return None
        fits = weight.ndim == 2 and len(weight) == self.vocab_size and x.ndim > 1
        fits = fits and x.shape[:-1].numel() == self.positions
        fits = fits and (bias is None or bias.shape == (self.vocab_size,))
        if not fits or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            return None
        # These are copies, because the model may go on to change them in place.
        return Logits(x.flatten(0, -2).clone(), weight, None if bias is None else bias.clone())


def _is_query(func: Any) -> bool:
    """Whether a torch function reads only a tensor's metadata, such as its shape."""
    name = getattr(func, "__name__", "")
    return name in _QUERIES or (name == "__get__" and func.__self__.__name__ in _PROPERTIES)


def _takes_all(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is ... or (isinstance(part, slice) and part == slice(None)) for part in parts)
