"""Puts one result into words: its name, its figure, and what it was held against."""

import math

from cl33.catalogue import MANIFEST_CLAIM
from cl33.cuts import find_cut
from cl33.report.notation import figure_text
from cl33.report.schema import Row

_SIGNS = {"≥ ": "at least ", "≤ ": "at most ", "≈": "about "}


def is_file(row: Row) -> bool:
    return row.claim == MANIFEST_CLAIM


def label(row: Row) -> str:
    """Names the figure in words, such as "top-1, wikipedia"."""
    if is_file(row):
        return row.of or "no unlisted file"
    if row.kind == "arithmetic":
        return f"{row.label}: {row.key.removeprefix('paper-').replace('-', ' ')}"
    return ", ".join(filter(None, (row.label, row.of and subject_label(row), row.variant)))


def subject_label(row: Row) -> str:
    """Names the cut, source or property that an entry's `of` gives."""
    of = row.of or row.id
    if cut := find_cut(of):
        return cut.label.removeprefix("the ")
    return of if row.kind == "measurement" else of.replace("_", " ")  # A source keeps its name.


def where(row: Row, among: list[Row]) -> str:
    """Names the checkpoint, slice and device, as far as they differ among results like this one."""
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
    low, high = (
        -math.inf if row.low is None else row.low,
        math.inf if row.high is None else row.high,
    )
    if row.verdict == "pass" and row.ties and not low <= row.measured <= high:
        cause = "rounded terms" if row.kind == "arithmetic" else "ties"
        figure += f" ({cause} allow {row.ties[0]:,.5g} to {row.ties[1]:,.5g})"
    return figure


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
        text = (
            f"{'frozen at' if row.is_frozen_figure else 'paper' if is_printed else 'stated'} {text}"
        )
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
