"""The one place where a figure, what it was held against, and a verdict are put into words."""

import math
import re
from collections.abc import Sequence

from cl33.catalogue import MANIFEST_CLAIM
from cl33.cuts import find_cut
from cl33.measure.intervals import Combined, value_of
from cl33.report.schema import ClaimSummary, Row

VERDICTS = {"holds": "PASS", "does not hold": "FAIL", "not settled": "NOT SETTLED"}
_SIGNS = {"≥ ": "at least ", "≤ ": "at most ", "≈": "about "}


def figure_text(value: float, unit: str, like: str = "") -> str:
    """Writes a figure with enough digits to compare it with `like`, the expected figure."""
    decimals = max(map(len, re.findall(r"\.(\d+)", like)), default=0)
    is_whole = unit == "number" and value == round(value) and abs(value) < 1e15
    if is_whole or unit in ("count", "length"):
        return f"{value:,.0f}"
    if unit in ("logits", "gap", "error"):
        return f"{value:.2g}"
    if unit == "number" or abs(value) >= 1e9:
        return f"{value:,.6g}"
    by_size = 1 if abs(value) >= 100 else 2 if abs(value) >= 10 else 3
    least = {"rate": 4, "bits": 3}.get(unit, by_size)
    return f"{value:,.{max(least, min(decimals + 1, 6))}f}" + ("×" if unit == "ratio" else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def verdict(summary: ClaimSummary) -> str:
    return VERDICTS.get(summary.verdict, "not claimed") + " (known)" * summary.known


def differences_from_pins(differences: list[str], verbose: bool = False) -> str:
    shown = differences if verbose else differences[:1] + ["and others"] * (len(differences) > 1)
    return f"differs from our pins in {counted(len(differences), 'file')}: {'; '.join(shown)}"


def is_file(row: Row) -> bool:
    return row.claim == MANIFEST_CLAIM


def label(row: Row, among: Sequence[Row] = ()) -> str:
    """Names the figure, such as "top-1, wikipedia", and tells it from its like `among` others."""
    if is_file(row):
        return row.of or "no unlisted file"
    if row.kind == "arithmetic":
        return f"{row.label}: {row.key.removeprefix('paper-').replace('-', ' ')}"
    twins = [one for one in among if (one.claim, one.of) == (row.claim, row.of)]
    differing = (
        key
        for key in ("checkpoint", "slice", "device")
        if len({getattr(one, key) for one in twins}) > 1
    )
    place = ", ".join(filter(None, (getattr(row, key) for key in differing)))
    name = ", ".join(filter(None, (row.label, row.of and subject_label(row), row.variant)))
    return name + f" ({place})" * bool(place)


def subject_label(row: Row) -> str:
    """Names the cut, source or property that an entry's `of` gives."""
    of = row.of or row.id
    if cut := find_cut(of):
        return cut.label.removeprefix("the ")
    return of if row.kind == "measurement" else of.replace("_", " ")  # A source keeps its name.


def measured(row: Row) -> str:
    if is_file(row):
        return {"pass": "matches" if row.of else "none", "fail": "differs"}.get(row.verdict, "")
    if row.measured is None:
        return ""
    figure = figure_text(row.measured, row.unit, row.expected)
    low = -math.inf if row.low is None else row.low
    high = math.inf if row.high is None else row.high
    if row.verdict == "pass" and row.ties and not low <= row.measured <= high:
        cause = "rounded terms" if row.kind == "arithmetic" else "ties"
        figure += f" ({cause} allow {row.ties[0]:,.5g} to {row.ties[1]:,.5g})"
    return figure


def finding(row: Row) -> str:
    """Gives the figure with what a reader needs beside it: its interval, or what it covered."""
    if row.measured is None:
        return "" if row.meets_claim is not None else "not measured"
    text = measured(row)
    if row.unit == "logits":
        text = f"logits move by {text}"
    if row.cannot_fail or row.covered:
        return f"{text}, {'and it cannot fail' if row.cannot_fail else row.covered}"
    if row.claimed and isinstance(row.by_row, Combined) and row.unit == "ratio":
        before, after = value_of(row.by_row.right), value_of(row.by_row.left)
        text = f"{_short(before)} -> {_short(after)}, {text}"
    if row.interval and (row.is_threshold or row.verdict == "reported"):
        text += f" (95 %: {' to '.join(map(_short, row.interval))})"
    return text


def _short(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def interval(row: Row) -> str:
    return " to ".join(figure_text(end, row.unit).rstrip("×") for end in row.interval or ())


def against(row: Row, is_papers: bool) -> str:
    """Says what the figure was held against. `is_papers` means that the ledger is the one we ship.

    A test's own threshold comes first, because that is the claim.
    """
    if is_file(row):
        return "the manifest"
    text = row.expected
    if row.claimed and row.claimed != row.expected:
        text = f"{row.claimed}; ledger: {row.expected}"
    elif text and not (row.claimed or row.is_threshold):
        is_printed = is_papers and row.basis in ("paper", "arithmetic")
        basis = "frozen at" if row.is_frozen_figure else "paper" if is_printed else "stated"
        text = f"{basis} {text}"
    for sign, words in _SIGNS.items():
        text = text.replace(sign, words)
    return text


def allowance(row: Row) -> str:
    """Gives the values that pass, with the rounding of a printed figure and every other margin."""
    if is_file(row) or not row.expected:
        return ""
    if row.low is None or row.high is None or row.low == row.high:
        return "none"
    return f"{row.low:,.7g} to {row.high:,.7g}"


def origin(row: Row) -> str:
    """Says where the expectation is from."""
    if row.claimed == row.expected:
        return "the threshold in the test"
    source = (
        "the model's own figure, written by cl33 freeze" if row.is_frozen_figure else row.source
    )
    return f"rows.{row.key} of the ledger" + f" ({source})" * bool(source)
