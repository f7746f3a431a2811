"""The table of claims and expected ranges, from results that have not been measured yet."""

from collections import defaultdict

from cl33.catalogue import claim_named
from cl33.report.render import results
from cl33.report.render.terminal import aligned
from cl33.report.schema import Row
from cl33.report.summary import STATEMENTS, entry_key, is_own_figure, part_of, question_of

COLUMNS = ("  entry", "figure", "expected", "range", "held against")


def claim_entries(rows: list[Row]) -> list[dict[str, object]]:
    """Every ledger entry, for `cl33 claims --json`."""
    kept = {"claim", "kind", "checkpoint", "slice", "of", "expected", "low", "high", "basis"}
    return [
        {"key": entry_key(row), "part": part_of(row), "statement": _statement(row)}
        | row.model_dump(include=kept | {"source", "on_miss"})
        for row in rows
    ]


def claim_lines(rows: list[Row], verbose: bool) -> list[str]:
    """One table for each part of the paper, Claim 1 first, with its essential checks on top."""
    listed = [
        row
        for row in rows
        if verbose or (row.expected and row.kind in ("measurement", "experiment"))
    ]
    parts: dict[str, list[Row]] = defaultdict(list, {part: [] for part in STATEMENTS})
    for row in sorted(listed, key=lambda row: (not question_of(row), is_own_figure(row))):
        parts[part_of(row)].append(row)
    lines = []
    for part, group in parts.items():
        if group:
            lines += ["", f"{part}  {STATEMENTS.get(part, '')}".rstrip()]
            lines += aligned([COLUMNS, *map(_cells, group)])
    if more := len(rows) - len(listed):
        lines += ["", f"-v lists {more} more: controls, experiments, files and arithmetic."]
    return lines


def _cells(row: Row) -> tuple[str, ...]:
    has_range = row.low is not None and row.high is not None and not results.is_file(row)
    accepted = f"{row.low:,.7g} to {row.high:,.7g}" if has_range else ""
    excuse = f"; a miss is {row.on_miss}" if row.on_miss else ""
    expected = results.expected(row) or "only reported"
    return (
        f"  {entry_key(row)}",
        results.label(row),
        expected,
        accepted,
        results.whose(row) + excuse,
    )


def _statement(row: Row) -> str:
    declared = claim_named(row.claim)
    return row.statement or (declared.statement if declared else "")
