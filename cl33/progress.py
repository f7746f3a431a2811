"""Shows how far a long job has come: as a bar on a terminal, and as plain lines in a log."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from cl33.errors import visible


class _InLines(tqdm):  # type: ignore[misc]
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # tqdm wipes its bar with an empty message.
            print(self, file=sys.stderr, flush=True)


def progress(label: str, unit: str, items: Iterable[int] | None = None, **counts: int) -> Any:
    """`counts` are tqdm's `total` and `initial`."""
    options: dict[str, Any] = {"desc": visible(label), "unit": unit, "leave": False, **counts}
    if sys.stderr.isatty():
        return tqdm(items, **options, delay=2, mininterval=0.5)
    line = "{desc}: {unit} {n} of {total}, {remaining} left{postfix}"
    return _InLines(items, **options, bar_format=line, delay=15, mininterval=30, maxinterval=60)
