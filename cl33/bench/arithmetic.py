"""Counts the FLOPs of the matmuls and attention that a function runs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

_ATTENTION = ("flash_attention_for_cpu", "flash_attention", "efficient_attention")


def _linear(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * weight[0]


def _causal_attention(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    """Half of the scores are never computed."""
    return math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1])


def count_operations(work: Callable[[], Any]) -> int:
    formulas: dict[Any, Any] = {
        getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}"): _causal_attention
        for kernel in _ATTENTION
    }
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        formulas[torch.ops.mkldnn._linear_pointwise] = _linear
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        work()
    return counter.get_total_flops()
