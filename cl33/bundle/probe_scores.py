"""Finds the scores that a probe's file stores. We have not seen the release's layout of them."""

import re

from cl33.bundle.checkpoints import ARCHITECTURE, Checkpoint, leaves
from cl33.errors import IntegrityError, Unsupported

_TOP1 = re.compile(r"top.?1(?!\d)|acc(?:uracy)?(?:@|_at_)?1?$", re.IGNORECASE)
_OTHER_MEASURE = re.compile(r"top.?[2-9]|@[2-9]|bits|loss|\bce\b|count|rows|weight|mix", re.I)


def stored_top1(probe: Checkpoint, source: str) -> float:
    """Returns the stored top-1 rate of this source. It is found by its keys, never by its value."""
    mentions = re.compile(rf"(?:(?:.*[/.:])|(?:top.?1|acc)_)?{re.escape(source)}(?:[/.:_].*)?")
    found = [
        (path, value)
        for path, value in leaves(probe.metadata)
        if isinstance(value, float) and 0 <= value <= 1
        if any(key == source or (mentions.fullmatch(key) and _names_top1(key)) for key in path)
    ]
    labels = [([key for key in path if key != source], value) for path, value in found]
    rates = {value for keys, value in labels if _names_top1(keys[-1] if keys else "")}
    rates = rates or {value for keys, value in labels if not _OTHER_MEASURE.search(" ".join(keys))}
    if len(rates) == 1:
        return rates.pop()
    failure = IntegrityError if ARCHITECTURE in probe.config else Unsupported
    raise failure(f"{probe.name}: it stores {len(rates) or 'no'} top-1 rates for {source}")


def _names_top1(key: str) -> bool:
    return any(_TOP1.search(part) for part in re.split(r"[/.:]", key))
