"""Chooses between oneDNN and the default BLAS, since on some CPUs oneDNN is far faster."""

import time
from collections.abc import Callable
from functools import cache, partial
from statistics import median
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A clear lead is needed, so that timing noise does not flip the choice between two runs.
LEAD = 1.25
MIN_ROWS = 256
SIDE = 1024
# For each new weight shape, this many output rows are compared with the default BLAS's, relative to
# their largest entry. Two fp32 kernels agree to 2e-6; TF32 and bfloat16 do not.
CHECKED_ROWS = 8
SAME_PRODUCT = 2e-5


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


def seconds_of(work: Callable[[], Any], device: torch.device) -> float:
    """Times some work. It waits for a GPU, whose kernels outlast their calls."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def time_products(
    side: int, device: torch.device, tries: int = 4, pick: Callable[[Any], float] = min
) -> dict[str, float]:
    """Returns each back end's FLOP/s on square fp32 matrices."""
    random = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, side, side, generator=random, dtype=torch.float32).to(device)
    products = {"blas": partial(F.linear, x, weight)}
    if x.is_cpu and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, side)
        products["onednn"] = partial(_onednn_linear, x, weight)
        # The audit cannot use this one: it would hold a second copy of every weight.
        products["onednn, packed weights"] = partial(_onednn_linear, x, packed)
    rounds = [[seconds_of(one, device) for one in products.values()] for _ in range(tries)]
    columns = zip(products, zip(*rounds, strict=True), strict=True)
    return {name: 2 * side**3 / pick(seconds) for name, seconds in columns}


@cache
def product_rates() -> dict[str, float]:
    """Times the CPU once. It takes the median, as a shared machine's speed varies."""
    return time_products(SIDE, torch.device("cpu"), tries=5, pick=median)


class fastest_products(TorchFunctionMode):
    """Sends large `F.linear` calls on the CPU to oneDNN, if that was timed to be faster.

    It is a function mode so that it also applies to foreign code, which we do not edit.
    """

    def __init__(self) -> None:
        super().__init__()
        rates = product_rates()
        self.uses_onednn = self._has_lead = rates.get("onednn", 0) > LEAD * rates["blas"]
        self.fallback_reason = ""  # Why the default BLAS took over again, if it did.
        self._checked: set[torch.Size] = set()

    def __enter__(self) -> Self:
        """A mode slows every small operation, such as a scan's steps, so an idle one stays out."""
        return super().__enter__() if self._has_lead else self

    def __exit__(self, *ending: Any) -> None:
        if self._has_lead:
            super().__exit__(*ending)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and self.uses_onednn and not kwargs and _suits(*args):
            product = _onednn_linear(*args)
            if args[1].shape in self._checked or self._matches(product, *args):
                return product
        return func(*args, **(kwargs or {}))

    def _matches(self, product: Tensor, x: Tensor, weight: Tensor, *bias: Tensor | None) -> bool:
        truth = F.linear(x.flatten(0, -2)[:CHECKED_ROWS], weight, *bias)
        gap = (product.flatten(0, -2)[:CHECKED_ROWS] - truth).abs().max() / truth.abs().max()
        if gap > SAME_PRODUCT:
            self.uses_onednn = False
            self.fallback_reason = (
                "oneDNN's products differ from the default BLAS's, which was used"
            )
        elif gap.isfinite():
            self._checked.add(weight.shape)
        return self.uses_onednn


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    plain = all(one.is_cpu and one.dtype == torch.float32 for one in (x, weight))
    plain = plain and not x.requires_grad  # oneDNN's operator has no backward pass.
    large = weight.ndim == 2 and x.numel() >= MIN_ROWS * max(64, weight.shape[1])
    return plain and large and weight.is_contiguous() and (bias is None or bias.is_contiguous())
