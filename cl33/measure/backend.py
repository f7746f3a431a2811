"""On some CPUs oneDNN multiplies fp32 matrices far faster than the default BLAS: time both."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A clear lead is needed, so that timing noise does not flip the choice between two runs.
LEAD = 1.25
MIN_ROWS = 256
SIDE = 1024


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


@cache
def product_rates() -> dict[str, float]:
    """Each back end's best of a few tries, in floating-point operations a second."""
    random = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, SIDE, SIDE, generator=random, dtype=torch.float32)
    backends: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"blas": F.linear}
    if hasattr(torch.ops.mkldnn, "_linear_pointwise") and torch.allclose(
        _onednn_linear(x, weight), F.linear(x, weight), atol=1e-3
    ):
        backends["onednn"] = _onednn_linear
    seconds = dict.fromkeys(backends, float("inf"))
    for _ in range(4):
        for name, linear in backends.items():
            start = time.perf_counter()
            linear(x, weight)
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return {name: 2 * SIDE**3 / best for name, best in seconds.items()}


class _OneDNNProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _suits(*args):
            return _onednn_linear(*args)
        return func(*args, **(kwargs or {}))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    plain = all(one.is_cpu and one.dtype == torch.float32 for one in (x, weight))
    large = weight.ndim == 2 and x.numel() >= MIN_ROWS * max(64, weight.shape[1])
    return plain and large and weight.is_contiguous() and (bias is None or bias.is_contiguous())


def fastest_products() -> AbstractContextManager[Any]:
    """Inside it, large `F.linear` calls on the CPU, anyone's, go to the faster back end."""
    rates = product_rates()
    return _OneDNNProducts() if rates.get("onednn", 0) > LEAD * rates["blas"] else nullcontext()
