"""The summary that ends a run, as plain lines."""

import textwrap

from rich.cells import cell_len, set_cell_size

from cl33.catalogue import CLAIM_1, GRID, STUDIES
from cl33.report.notation import visible
from cl33.report.render import controls, words
from cl33.report.render.findings import Finding, claim_blocks, studies
from cl33.report.schema import Comparison, Report

WIDTH = 100
# Without -v, no more notes than this are shown.
FEW_NOTES = 5


def report_lines(report: Report, verbose: bool = False) -> list[str]:
    notes = words.explanations(report, "caution", "inconclusive") + words.remarks(report)
    if verbose or report.is_selection:
        notes += words.explanations(report, "not-replicated", "unmeasured", "reported")
    if not verbose and len(notes) > FEW_NOTES:
        notes[FEW_NOTES:] = [f"Other notes: {len(notes) - FEW_NOTES}, which -v shows."]
    ending = [*_comparison_lines(report.comparison), *_packed(notes + _counts(report, verbose))]
    ending += [*words.failures(report), words.outcome(report)]
    paper = _wrapped(words.whose_claims(report)) if report.paper or verbose else []
    blocks = [[words.which_weights(report), *paper], *(_tables(report) if verbose else ())]
    blocks += [_study_lines(report), _claim_lines(report), list(filter(None, ending))]
    return [visible(line) for block in blocks if block for line in ("", *block)][1:]


def aligned(table: list[tuple[str, ...]]) -> list[str]:
    """Pads each cell to the width of its column."""
    table = [tuple(map(visible, cells)) for cells in table]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(set_cell_size, cells, widths)).rstrip() for cells in table]


def _claim_lines(report: Report) -> list[str]:
    blocks, lines = claim_blocks(report), []
    figures = iter(_indented([one for _, findings in blocks for one in findings]))
    for summary, findings in blocks:
        heading, verdict = f"{summary.claim:<7}  {summary.statement}", words.claim_verdict(summary)
        lines.append(f"{heading:<{WIDTH - 14}}  {verdict}")
        lines += [next(figures) for _ in findings]
        lines += _wrapped(f"  ({'; '.join(summary.caveats)})") if summary.caveats else []
    return lines


def _study_lines(report: Report) -> list[str]:
    if not (found := studies(report)):
        return []
    scales = () if report.is_selection else (CLAIM_1, GRID)
    told = (line for part in scales for line in _wrapped(f"  {controls.for_scale(report, part)}"))
    return ["Studies: our own protocols, which decide no claim", *_indented(found), *told]


def _indented(findings: list[Finding]) -> list[str]:
    return aligned([("", *one) for one in findings])


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(visible(text), WIDTH, subsequent_indent="   ", break_on_hyphens=False)


def _counts(report: Report, verbose: bool) -> list[str]:
    counts = words.tallies(report)
    if not report.is_selection and report.coverage:
        counts.append(f"{words.UNTESTABLE}: {words.counted(len(report.coverage), 'claim')}.")
    if not report.is_selection and all(row.kind not in STUDIES for row in report.rows):
        counts.append("Our controls: --studies.")
    return counts + ["Every figure: -v."] * (not verbose)


def _packed(sentences: list[str]) -> list[str]:
    """Puts as many whole sentences on each line as fit."""
    lines: list[str] = []
    for sentence in sentences:
        if lines and lines[-1].endswith(".") and len(lines[-1]) + 2 + len(sentence) <= WIDTH:
            lines[-1] += f"  {sentence}"
        else:
            lines.append(sentence)
    return lines


def _comparison_lines(comparison: Comparison | None) -> list[str]:
    """Says what changed since the baseline. The regressions themselves are among the failures."""
    if comparison is None:
        return []
    lines = [f"changed: {line}" for line in comparison.changes]
    if comparison.not_compared:
        lines.append(f"not compared: {', '.join(comparison.not_compared)}")
    regressions = words.counted(len(comparison.regressions), "regression")
    return [*lines, f"Baseline: {regressions} in {comparison.compared} figures compared."]


def _tables(report: Report) -> list[list[str]]:
    """Returns the blocks that only -v prints."""
    blocks = [
        [heading, *aligned([words.COLUMNS, *words.cells(report, rows)])]
        for heading, rows in words.sections(report).items()
    ]
    if (recorded := report.training_controls) and not report.is_selection:
        table = [controls.COLUMNS, *controls.table(recorded)]
        blocks.append([controls.HEADING, controls.method(recorded), *aligned(table)])
    if report.coverage and not report.is_selection:
        blocks.append([words.UNTESTABLE, *(f"- {line}" for line in words.coverage_lines(report))])
    bindings = report.bindings.items()
    return [*blocks, [f"bound {name}: {line}" for name, evidence in bindings for line in evidence]]
