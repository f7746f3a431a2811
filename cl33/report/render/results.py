"""How one result is put into words: its name, its figure, and what it was held against."""

import math
import re

from cl33.catalogue import MANIFEST_CLAIM, claim_named
from cl33.cuts import find_cut
from cl33.report.notation import figure_text
from cl33.report.schema import Row
from cl33.report.summary import is_own_figure, is_threshold

_SIGNS = {"≥ ": "at least ", "≤ ": "at most ", "≈": "about "}


def is_file(row: Row) -> bool:
    return row.claim == MANIFEST_CLAIM


def label(row: Row) -> str:
    """Names the figure in words, such as "top-1, wikipedia"."""
    if is_file(row):
        return row.of or "no unlisted file"
    declared = claim_named(row.claim)
    name = (declared and declared.label) or row.claim
    if row.kind == "arithmetic":
        return f"{name}: {row.id.removesuffix('-cpu').removeprefix('paper-').replace('-', ' ')}"
    return f"{name}, {subject_label(row)}" if row.of else name


def subject_label(row: Row) -> str:
    """Names the cut, source or property that an entry's `of` gives."""
    of = row.of or row.id
    if cut := find_cut(of):
        return cut.label.removeprefix("the ")
    return of if row.kind == "measurement" else of.replace("_", " ")  # A source keeps its name.


def where(row: Row, among: list[Row]) -> str:
    """The checkpoint, slice and device, as far as they differ between results like this one."""
    twins = [one for one in among if (one.claim, one.of) == (row.claim, row.of)]
    return ", ".join(
        getattr(row, field)
        for field in ("checkpoint", "slice", "device")
        if getattr(row, field) and len({getattr(one, field) for one in twins}) > 1
    )


def measured(row: Row) -> str:
    if is_file(row):
        return {"pass": "matches" if row.of else "none", "fail": "differs"}.get(row.verdict, "")
    if row.measured is None:
        return ""
    figure = figure_text(row.measured, row.unit, row.expected)
    low, high = _limits(row)
    if row.verdict == "pass" and row.ties and not low <= row.measured <= high:
        cause = "rounded terms" if row.kind == "arithmetic" else "ties"
        figure += f" ({cause} allow {row.ties[0]:,.5g} to {row.ties[1]:,.5g})"
    return figure


def interval(row: Row) -> str:
    return " to ".join(figure_text(end, row.unit).rstrip("×") for end in row.interval or ())


def expected(row: Row) -> str:
    if is_file(row):
        return "its hash" if row.of else "none"
    return row.expected


def whose(row: Row) -> str:
    """Where the expected value comes from. Empty for a figure that is only reported."""
    if is_file(row):
        return "the manifest"
    if not row.expected:
        return ""
    if is_own_figure(row):
        return "own frozen figure"
    if row.basis in ("paper", "arithmetic"):
        return "the paper" if row.basis == "paper" else "the model card"
    return "threshold" if is_threshold(row) else "the ledger"


def allowance(row: Row) -> str:
    """How far the figure may lie from the expected one, with every allowance included."""
    if not row.expected or is_file(row):
        return ""
    if is_threshold(row) or re.search(r"\d to ", row.expected):
        return "none"
    if row.low is None or row.high is None:
        return ""
    if re.search(r"\d\D? ?[–—-] ?\d", row.expected):
        return f"{row.low:,.4g} to {row.high:,.4g}"
    half = (row.high - row.low) / 2
    if row.unit == "count" and half < 1:
        return "none"
    return (
        f"± {half:,.0f}"
        if half >= 100
        else f"± {float(f'{half:.2g}'):.10f}".rstrip("0").rstrip(".")
    )


def target(row: Row) -> str:
    """The expected value and its allowance in plain words: "at least 100×" or "68.6 ± 0.057"."""
    text, margin = expected(row), allowance(row)
    for sign, words in _SIGNS.items():
        text = text.replace(sign, words)
    if "±" in text or margin in ("", "none"):
        return text
    return f"{text} {margin}" if margin.startswith("±") else f"{text} (accepts {margin})"


def verdict(row: Row) -> str:
    return "cannot fail" if row.cannot_fail else row.verdict


def _limits(row: Row) -> tuple[float, float]:
    return -math.inf if row.low is None else row.low, math.inf if row.high is None else row.high
