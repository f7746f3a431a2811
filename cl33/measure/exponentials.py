"""Most cuts leave most streams alone, so a foreign readout asks for the same rotors again."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# This is enough for the three streams, and for what one cut makes of them.
KEPT = 6


class SharedExponentials(TorchFunctionMode):
    """Inside it, `matrix_exp` of exactly the same matrices is computed once."""

    def __init__(self) -> None:
        super().__init__()
        self.known: list[tuple[Tensor, Tensor]] = []  # The most recently used come last.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not getattr(func, "__name__", "").endswith("matrix_exp") or kwargs:
            return func(*args, **(kwargs or {}))
        (matrices,) = args
        # Copies are kept and handed out, since the code and our hooks may write in place.
        for index, (given, _) in enumerate(self.known):
            if given.dtype == matrices.dtype and torch.equal(given, matrices):
                self.known.append(self.known.pop(index))
                break
        else:
            self.known = [*self.known[1 - KEPT :], (matrices.clone(), func(matrices))]
        return self.known[-1][1].clone()
