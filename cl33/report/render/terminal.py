"""The table that ends a run, as plain lines."""

from collections.abc import Callable

from rich.cells import cell_len, set_cell_size

from cl33.report.gate import Comparison
from cl33.report.notation import visible
from cl33.report.render import controls, words
from cl33.report.schema import Report


def _aligner(table: list[tuple[str, ...]]) -> Callable[[tuple[str, ...]], str]:
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return lambda cells: "  ".join(map(set_cell_size, cells, widths)).rstrip()


def _recorded_lines(report: Report) -> list[str]:
    if not (recorded := report.training_controls):
        return []
    table = [controls.COLUMNS, *controls.table(recorded)]
    return [controls.HEADING, controls.method(recorded), *map(_aligner(table), table)]


def report_lines(report: Report) -> list[str]:
    sections = {
        heading: [tuple(map(visible, words.cells(row))) for row in rows]
        for heading, rows in words.sections(report).items()
    }
    aligned = _aligner([words.COLUMNS, *(cells for rows in sections.values() for cells in rows)])
    lines = [aligned(words.COLUMNS)]
    for heading, rows in sections.items():
        lines += ["", heading, *map(aligned, rows)]
    blocks = [
        _recorded_lines(report),
        ["Coverage (claims of the paper that no released file can settle)"] * bool(report.coverage)
        + words.coverage_lines(report),
        [
            f"bound {name}: {line}"
            for name, evidence in report.bindings.items()
            for line in evidence
        ],
        words.explanations(report) + words.remarks(report),
        [
            "; ".join(words.tallies(report)),
            words.which_weights(report),
            words.verdict_sentence(report),
        ],
    ]
    for block in filter(None, blocks):
        lines += ["", *map(visible, block)]
    return lines


def comparison_lines(comparison: Comparison) -> list[str]:
    """The regressions themselves are among the report's notes."""
    lines = [f"changed: {line}" for line in comparison.changes]
    if comparison.not_compared:
        lines.append(f"not compared: {', '.join(comparison.not_compared)}")
    count = len(comparison.regressions)
    lines.append(f"Baseline: {count} regressions in {comparison.compared} figures compared.")
    return ["", *map(visible, lines)]
