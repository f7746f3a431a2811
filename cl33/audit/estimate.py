"""Tells the user early how long a large audit will take."""

import sys

import pytest

from cl33.audit.state import STATE, State
from cl33.catalogue import HEADLINE_PARTS
from cl33.cuts import OPS_OFF

_TOLD = pytest.StashKey[bool]()
LARGE_CHECKPOINT_BYTES = 100 << 20
# A slice that is not read yet is sized from its file: 4 bytes an id, or 2 in an archive.
_BYTES_AN_ID = {"npy": 4, "npz": 2}
# One run of the emitter, the head or the probe uses about this share of a checkpoint's weights.
_SHARE = 0.45
# The share of the best product rate that a whole audit of the published size keeps up.
_EFFICIENCY = 0.55
# The causality test runs the emitter on about so many tokens of a frozen slice.
_CAUSALITY_TOKENS = 64 * 1024


def announce_duration(config: pytest.Config) -> None:
    state = config.stash[STATE]
    worker = getattr(config, "workerinput", {"workerid": "gw0"})["workerid"]
    if config.stash.get(_TOLD, False) or worker != "gw0":
        return
    config.stash[_TOLD] = True
    if not config.option.quick and (operations := _operations(state)):
        from cl33.measure.backend import product_rates

        minutes = operations / (_EFFICIENCY * max(product_rates().values())) / 60
        words = [f"expect about {max(1, round(minutes))} min on this CPU, after any download."]
        words += [] if "core" in config.option.markexpr else ["-m core is the short audit."]
        words += ["--quick is a preview."]
        words += [] if config.option.resume else ["--resume DIR keeps what is done."]
        print("\ncl33:", *words, file=sys.stderr)


def _size(state: State, name: str) -> int:
    tree = state.bundle.tree
    path = tree.folder / name if tree.folder else None
    return path.stat().st_size if path and path.is_file() else tree.sizes.get(name, 0)


def _operations(state: State) -> float:
    """Counts two operations for each weight and token, in each planned pass on the CPU."""
    ledger = state.bundle.ledger
    total = 0.0
    for (checkpoint, name, device, place), cuts in state.planned.items():
        if device != "cpu" or not checkpoint or not name:
            continue
        size, rows = _size(state, ledger.checkpoints[checkpoint].file), ledger.slices[name]
        if size < LARGE_CHECKPOINT_BYTES:
            continue
        file = rows.file or ""
        tokens = rows.wikitext.tokens if rows.wikitext else 0
        tokens += _size(state, file) // _BYTES_AN_ID.get(file[-3:], 4) if file else 0
        # The cuts share one emitter, and each but ops-off runs the head. The swap test runs an
        # emitter of its own in place of a head, and decoding runs an emitter and the probe.
        is_decoded = place < len(HEADLINE_PARTS) and file.endswith(".npz")
        halves = bool(cuts) + len(cuts - {OPS_OFF}) + 2 * is_decoded
        runs = halves * tokens / rows.every
        runs += _CAUSALITY_TOKENS * ("swap" in cuts and file.endswith(".npy"))
        total += 2 * _SHARE * size / 4 * runs
    return total
