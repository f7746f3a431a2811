"""Times the jobs in alternating order, so that a busy machine slows both ways alike."""

import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from cl33.bench.jobs import SAME_BACK_END, Jobs
from cl33.bundle.checkpoints import save_checkpoint
from cl33.bundle.tree import File
from cl33.measure.backend import seconds_of, time_products
from cl33.measure.devices import device_name, use_true_fp32
from cl33.models import config
from cl33.models.designs import OperatorLM
from cl33.oplm.probe import Probe
from cl33.runtime.subject import Subject

ROUNDS, MIN_ROUNDS = 5, 2
# Unless the rounds are given, no further one starts if it would end after this.
BUDGET_SECONDS = 240
ROOF_SIDES = {"cpu": (1024, 2048), "cuda": (4096, 8192)}
# A batch is never larger than the published frozen slice.
MAX_ROWS = 24
# The two ways must agree this closely, in nats a token.
AGREEMENT = 2e-5
_ATTENTION = ("flash_attention_for_cpu", "flash_attention", "efficient_attention")


@contextmanager
def random_subject(device: str) -> Iterator[Subject]:
    """Our model at the published shape, with random weights, loaded from files as in an audit."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        lm, probe = Path(folder, "published_shape.pt"), Path(folder, "probe.pt")
        torch.manual_seed(0)
        save_checkpoint(lm, OperatorLM(config.PUBLISHED_SHAPE), config.PUBLISHED_SHAPE, 0)
        save_checkpoint(probe, Probe(config.PUBLISHED_PROBE_SHAPE), config.PUBLISHED_PROBE_SHAPE, 0)
        yield Subject.open(File.loose(lm), File.loose(probe), device)


@torch.no_grad()
def benchmark(subject: Subject, rounds: int | None = None) -> dict[str, Any]:
    deadline, device = time.monotonic() + BUDGET_SECONDS, subject.device
    use_true_fp32()
    rows = min(MAX_ROWS, subject.weights.batch_rows(subject.model.context))
    jobs = Jobs(subject, rows)
    # Measuring the gaps also warms both ways up.
    heldout_gap, same_counts = jobs.heldout_gap()
    grid_gap = jobs.grid_gap()
    ways = jobs.ways()
    operations = {job: count_operations(ways[job]["ours"]) for job in ways}

    seconds: dict[str, dict[str, list[float]]] = {job: defaultdict(list) for job in ways}
    roofs: dict[str, float] = defaultdict(float)
    for done in tqdm(range(1, 1 + (rounds or ROUNDS)), "rounds", disable=None, leave=False):
        start = time.monotonic()
        for job, works in ways.items():
            for way, work in list(works.items())[:: 1 if done % 2 else -1]:
                seconds[job][way].append(seconds_of(work, device))
            for side in ROOF_SIDES[device.type]:
                for name, rate in time_products(side, device, tries=2).items():
                    roofs[name] = max(roofs[name], rate)
        if not rounds and done >= MIN_ROUNDS and 2 * time.monotonic() - start > deadline:
            break

    median = {job: statistics.median(seconds[job]["ours"]) for job in operations}
    speedups = {job: _speedups(seconds[job], "plain") for job in operations}
    fair = {job: _speedups(seconds[job], SAME_BACK_END) for job in operations}
    roof = max(roofs.values())
    return {
        "model": subject.weights.name,
        "binding": subject.weights.evidence[0],
        "parameters": subject.checkpoint.parameters,
        "device": device_name(device),
        "threads": torch.get_num_threads(),
        "tokens": jobs.text.numel(),
        "grid_speedup": statistics.median(speedups["grid"]),
        "heldout_speedup": statistics.median(speedups["heldout"]),
        "grid_speedup_same_backend": statistics.median(fair["grid"]),
        "heldout_speedup_same_backend": statistics.median(fair["heldout"]),
        "roof_fraction": sum(operations.values()) / sum(median.values()) / roof,
        "speedups": speedups,
        "speedups_same_backend": fair,
        "seconds": seconds,
        "operations": operations,
        "product_rates": roofs,
        "back_end": "onednn" if device.type == "cpu" and jobs.products.uses_onednn else "blas",
        "gap_nats": {"grid": grid_gap, "heldout": heldout_gap},
        "agrees": bool(same_counts and grid_gap <= AGREEMENT and heldout_gap <= AGREEMENT),
        "gave_way": list(filter(None, [jobs.products.fallback_reason])),
        "peak_bytes": peak_bytes(device),
    }


def _speedups(seconds: dict[str, list[float]], over: str) -> list[float]:
    pairs = zip(seconds[over], seconds["ours"], strict=True)
    return [plain / ours for plain, ours in pairs]


def peak_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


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
