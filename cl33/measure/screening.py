"""Decides when a wide head may be screened in bfloat16, and holds the screen against fp32."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from cl33.measure.coarse_head import coarse_scan
from cl33.measure.tiles import AffineHead, Scan, scan_vocabulary

# A narrow head spends its time on exponentials, and a few positions theirs on reading the weights.
MIN_WIDTH, MIN_VOCABULARY, MIN_POSITIONS = 512, 16_384, 512
BLOCK_POSITIONS = 1024
# A head's first block is checked at every position, and each later one at so many.
CHECKED_POSITIONS = 32
# The mean loss of a block must be this near that of fp32, in nats a token.
SAME_LOSS = 2e-5
# Two fp32 kernels give the likeliest tokens' logits at least this nearly alike.
SAME_LOGITS = 1e-4
# The screen must be so many times as fast as fp32, which pays for its checks.
LEAD = 1.15
USED = (
    "the vocabulary was screened in bfloat16: top-1 and top-5 are exact, and the loss is checked"
    f" against fp32 to {SAME_LOSS:g} nats a token; --no-screening turns this off"
)

_ACTIVE: ContextVar["Screen | None"] = ContextVar("screen", default=None)


def cpu_has_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def scan_affine(head: AffineHead, features: Tensor, targets: Tensor, top: int = 0) -> Scan:
    """Does what `scan_vocabulary` does, through the active screen if the head suits it."""
    is_wide = features.shape[1] >= MIN_WIDTH and len(head.weight) >= MIN_VOCABULARY
    suits = is_wide and len(features) >= MIN_POSITIONS and features.dtype == torch.float32
    if suits and features.is_cpu and (screen := _ACTIVE.get()):
        count = -(-len(features) // BLOCK_POSITIONS)
        blocks = zip(features.tensor_split(count), targets.tensor_split(count), strict=True)
        return Scan.joined(screen.scan(head, *block, top) for block in blocks)
    return _exact(head, features, targets, top)


def _exact(head: AffineHead, features: Tensor, targets: Tensor, top: int) -> Scan:
    return scan_vocabulary(head, features, targets, len(head.weight), top)


class Screen:
    """A head that once fails a check, or is no faster screened, is run in fp32 from then on."""

    def __init__(self, allowed: bool) -> None:
        self.is_on = allowed and cpu_has_bf16()
        self.was_used = False
        self.reasons: dict[str, None] = {}  # Why it gave way, if it did.
        self._trusted: dict[tuple[torch.Size, int], bool] = {}  # By a head's shape, and `top`.

    @property
    def notes(self) -> list[str]:
        return [*[USED] * self.was_used, *self.reasons]

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self if self.is_on else None)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def scan(self, head: AffineHead, features: Tensor, targets: Tensor, top: int) -> Scan:
        kind = (head.weight.shape, top)
        is_first = kind not in self._trusted
        if not self._trusted.get(kind, True):
            return _exact(head, features, targets, top)

        start = time.perf_counter()
        scan, usable = coarse_scan(head, features, targets, top)
        middle = time.perf_counter()
        redone = ~usable
        redone[:: 1 if is_first else max(1, len(usable) // CHECKED_POSITIONS)] = True
        exact = _exact(head, features[redone], targets[redone], top)
        # On a first block, this is the screen's cost in units of one fp32 scan.
        cost = (middle - start) / (time.perf_counter() - middle) + (~usable).double().mean()

        reason = _fault(scan.at(redone & usable), exact.at(usable[redone]), len(usable))
        reason = reason or "it is no faster" * bool(is_first and cost > 1 / LEAD)
        self._trusted[kind] = not reason
        if reason:
            self.reasons[f"the screening in bfloat16 gave way to fp32, because {reason}"] = None
            return exact if is_first else _exact(head, features, targets, top)
        self.was_used = True
        for whole, part in zip(scan, exact.at(~usable[redone]), strict=True):
            whole[~usable] = part
        return scan


def _fault(screened: Scan, exact: Scan, positions: int) -> str:
    """Says how the screen fails on a sample of a block of so many positions, if it does."""
    errors = screened.losses - exact.losses
    if not len(errors):
        return "it could vouch for no position"
    if not torch.allclose(screened.top_logits, exact.top_logits, SAME_LOGITS, SAME_LOGITS):
        return "it missed one of the likeliest tokens"
    # Errors of both signs cancel in a block's mean, which then lies within spread / √positions.
    spread = float(errors.square().mean().sqrt())
    unseen = 3 * spread * (1 / len(errors) - 1 / positions) ** 0.5
    if not (2 * spread / positions**0.5 <= SAME_LOSS and errors.mean().abs() <= SAME_LOSS + unseen):
        return f"its loss may be off by more than {SAME_LOSS:g} nats a token"
    return ""
