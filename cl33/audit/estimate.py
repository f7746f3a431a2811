"""Tells the user early how long a large audit will take."""

import sys

import pytest

from cl33.audit.state import STATE, State

_TOLD = pytest.StashKey[bool]()
LARGE_CHECKPOINT_BYTES = 100 << 20
# A slice that is not read yet is sized from its file: 4 bytes an id, or 2 in an archive.
_BYTES_AN_ID = {"npy": 4, "npz": 2}
# Of a checkpoint's weights, the share that each run of the emitter, the head or the probe uses.
_SHARE = 0.45
# The share of the best product rate that a whole audit of the published size keeps up.
_EFFICIENCY = 0.55
# The swap test and causality, on a frozen slice: about twelve whole passes of 1,024 tokens.
_STRUCTURE_TOKENS = 12 * 1024


def announce_duration(config: pytest.Config) -> None:
    state = config.stash[STATE]
    worker = getattr(config, "workerinput", {"workerid": "gw0"})["workerid"]
    if config.stash.get(_TOLD, False) or worker != "gw0":
        return
    config.stash[_TOLD] = True
    if operations := _operations(state):
        from cl33.measure.backend import product_rates

        minutes = operations / (_EFFICIENCY * max(product_rates().values())) / 60
        print(
            f"\ncl33: expect about {max(1, round(minutes))} min on this CPU, after any"
            " download. -m core is the short audit; --resume DIR keeps what is done.",
            file=sys.stderr,
        )


def _size(state: State, name: str) -> int:
    tree = state.bundle.tree
    path = tree.folder / name if tree.folder else None
    return path.stat().st_size if path and path.is_file() else tree.sizes.get(name, 0)


def _operations(state: State) -> float:
    """Two for each weight and token, in each pass that the selected CPU rows will make."""
    ledger = state.bundle.ledger
    total = 0.0
    for (checkpoint, name, device), cuts in state.planned.items():
        if device != "cpu" or not checkpoint or not name:
            continue
        size, rows = _size(state, ledger.checkpoints[checkpoint].file), ledger.slices[name]
        if size < LARGE_CHECKPOINT_BYTES:
            continue
        file = rows.file or ""
        tokens = rows.wikitext.tokens if rows.wikitext else 0
        tokens += _size(state, file) // _BYTES_AN_ID.get(file[-3:], 4) if file else 0
        heads = max(1, len(cuts - {"ops_off"}))  # ops-off is usually spared its head
        both = bool(cuts) and file.endswith(".npz")  # a held-out slice is decoded, and then scored
        runs = (1 + heads + 2 * both) * tokens / rows.every
        runs += 2 * _STRUCTURE_TOKENS * file.endswith(".npy")
        total += 2 * _SHARE * size / 4 * runs
    return total
