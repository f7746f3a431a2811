"""The table of claims and expected ranges, from results that have not been measured yet."""

from cl33.report.render import results
from cl33.report.render.terminal import aligned
from cl33.report.schema import STATEMENTS, Row

COLUMNS = ("", "entry", "figure", "expected", "allowance", "a miss is")


def claim_entries(rows: list[Row]) -> list[dict[str, object]]:
    """Returns every ledger entry, for `cl33 claims --json`."""
    kept = {"key", "part", "statement", "claim", "kind", "checkpoint", "slice", "of", "expected"}
    kept |= {"claimed", "low", "high", "basis", "source", "on_miss"}
    return [row.model_dump(include=kept) for row in rows]


def claim_lines(rows: list[Row], is_papers: bool, verbose: bool) -> list[str]:
    """Returns one table for each part of the paper, with the tests' own thresholds on top."""
    listed = [
        row
        for row in rows
        if verbose or (row.kind == "measurement" and row.expected) or _is_stated_study(row)
    ]
    parts: dict[str, list[tuple[str, ...]]] = {part: [] for part in STATEMENTS}
    for row in sorted(listed, key=lambda row: not row.claimed):
        expected = results.against(row, is_papers) or "nothing"
        cells = ("", row.key, results.label(row), expected, results.allowance(row))
        parts.setdefault(row.part, []).append((*cells, row.on_miss or "a failure"))
    lines = []
    for part, table in parts.items():
        if table:
            lines += [
                "",
                f"{part}  {STATEMENTS.get(part, '')}".rstrip(),
                *aligned([COLUMNS, *table]),
            ]
    if more := len(rows) - len(listed):
        lines += ["", f"-v lists {more} more: studies, files and arithmetic."]
    return lines


def _is_stated_study(row: Row) -> bool:
    return row.kind == "experiment" and row.bears_on_claim
