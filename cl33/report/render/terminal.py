"""The report that ends a run, as plain lines. The summary comes last, where the eye lands."""

import textwrap

from rich.cells import cell_len, set_cell_size

from cl33.report.gate import Comparison
from cl33.report.notation import visible
from cl33.report.render import controls, words
from cl33.report.render.findings import Finding, finding, findings
from cl33.report.schema import ClaimSummary, Report
from cl33.report.summary import HEADLINES, STATEMENTS, is_selection

WIDTH = 100
# With pytest's own header and last line, this many lines still fit into 40.
HEIGHT = 31
_ROOM_FOR_NOTES = 3
_MAX_LABEL_WIDTH = 40
# A selection's other results are spelt out if there are no more than this.
_FEW_RESULTS = 8


def report_lines(
    report: Report, verbose: bool = False, comparison: Comparison | None = None
) -> list[str]:
    """Failures and the gate's findings are always whole.

    Without `verbose`, the rest fits WIDTH and HEIGHT.
    """
    summary = _summary_lines(report, verbose)
    if not verbose and len(summary) > HEIGHT - _ROOM_FOR_NOTES:
        summary = _summary_lines(report, verbose, tight=True)
    gate = comparison_lines(comparison)[1:] if comparison else []
    notes = words.explanations(report, "caution") + words.remarks(report)
    if verbose or is_selection(report):
        notes += words.explanations(report, "inconclusive", "not-replicated", "unmeasured")
    if verbose:
        blocks = [*_full_report(report), words.explanations(report, "reported") + notes + gate]
    else:
        blocks = [_within(notes, HEIGHT - len(summary) - len(gate[-1:]) - 1) + gate]
    blocks += [words.failures(report), summary]
    return [visible(line) for block in blocks if block for line in ("", *block)][1:]


def comparison_lines(comparison: Comparison) -> list[str]:
    """What changed since the baseline. The regressions themselves are among the failures."""
    lines = [f"changed: {line}" for line in comparison.changes]
    if comparison.not_compared:
        lines.append(f"not compared: {', '.join(comparison.not_compared)}")
    regressions = words.counted(len(comparison.regressions), "regression")
    lines.append(f"Baseline: {regressions} in {comparison.compared} figures compared.")
    return ["", *map(visible, lines)]


def aligned(table: list[tuple[str, ...]]) -> list[str]:
    """Pads each cell to the width of its column."""
    table = [tuple(map(visible, cells)) for cells in table]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(set_cell_size, cells, widths)).rstrip() for cells in table]


def _summary_lines(report: Report, verbose: bool, tight: bool = False) -> list[str]:
    """With `tight`, each finding is cut to one line, and what is only background is left out."""
    selection = is_selection(report)
    summaries = words.selected_summaries(report)
    lines = [f"Paper: {words.AUTHOR}, {words.TITLE.partition(':')[0]}, DOI {words.DOI}."]
    lines += [*_wrapped(words.which_weights(report)), ""]
    told: set[str] = set()
    for one in summaries:
        if one.verdict not in words.UNJUDGED:
            lines += _claim_heading(one) + _finding_lines(
                findings(report, one), 1 if tight else None
            )
            lines += (
                [] if tight or selection else _wrapped(f"       {words.for_scale(report, one)}", 7)
            )
            told.update(one.rows)
    others = [row for row in report.rows if row.id not in told]
    if selection and not verbose and 0 < len(others) <= _FEW_RESULTS:
        lines.append("Results that decide no claim")
        lines += _finding_lines([finding(row, others) for row in others])
    counts = words.tallies(report) + ([] if selection else words.untestable(report))
    reported = [one.claim for one in summaries if one.verdict == "reported"]
    if reported and not tight:
        counts.append(f"Reported, but not judged: {', '.join(reported)}.")
    counts += [] if verbose else ["-v shows every result."]
    counts += [] if selection or report.bundle.repository else [words.NOT_THE_PAPER]
    return [
        *lines,
        *[""] * bool(lines[-1]),
        *_packed(counts),
        *_wrapped(words.verdict_sentence(report)),
    ]


def _claim_heading(summary: ClaimSummary) -> list[str]:
    name_width = max(map(len, HEADLINES)) if summary.claim in STATEMENTS else 0
    verdict = summary.verdict.upper()
    room = WIDTH - len(verdict) - 2
    *above, last = _wrapped(f"{summary.claim:<{name_width}}  {summary.statement}", 9, room)
    lines = [*above, f"{last:<{min(room, 70)}}  {verdict}"]
    if summary.caveats:
        lines += _wrapped(f"       ({'; '.join(summary.caveats)})", 8)
    return lines


def _finding_lines(found: list[Finding], most: int | None = None) -> list[str]:
    """`most` limits the lines of one finding. A long one breaks before what it was held against."""
    width = min(max((len(one.label) for one in found), default=0), _MAX_LABEL_WIDTH)
    indent = width + 9
    lines = []
    for answer, label, evidence in found:
        start = f"  {answer:<4} {label:<{width}}  "
        figures, _, against = evidence.rpartition("; ")
        if figures and not most and len(start + figures) < WIDTH < len(start + evidence):
            lines += [f"{start}{figures};", *_wrapped(" " * indent + against, indent)]
        else:
            lines += _wrapped(start + evidence, indent, lines=most)
    return lines


def _wrapped(text: str, indent: int = 2, width: int = WIDTH, lines: int | None = None) -> list[str]:
    return textwrap.wrap(
        visible(text),
        width,
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
        max_lines=lines,
        placeholder=" ... (-v)",
    )


def _packed(sentences: list[str]) -> list[str]:
    """Puts as many whole sentences on each line as fit."""
    lines: list[str] = []
    for sentence in sentences:
        if lines and len(lines[-1]) + 2 + len(sentence) <= WIDTH:
            lines[-1] += f"  {sentence}"
        else:
            lines += _wrapped(sentence)
    return lines


def _within(notes: list[str], room: int) -> list[str]:
    """As many notes as fit in `room` lines. The first is always shown, and the rest are counted."""
    lines: list[str] = []
    for shown, note in enumerate(notes):
        wrapped = _wrapped(note, lines=3 if room > 3 else 1)
        is_last = shown == len(notes) - 1
        if lines and len(lines) + len(wrapped) + (not is_last) > room:
            return [*lines, f"and {words.counted(len(notes) - shown, 'more note')}, which -v shows"]
        lines += wrapped
    return lines


def _full_report(report: Report) -> list[list[str]]:
    """The blocks that only -v prints."""
    blocks = [
        [heading, *aligned([words.COLUMNS, *map(words.cells, rows)])]
        for heading, rows in words.sections(report, words.CLAIMS_FIRST).items()
    ]
    if not is_selection(report):
        if recorded := report.training_controls:
            table = [controls.COLUMNS, *controls.table(recorded)]
            blocks.append([controls.HEADING, controls.method(recorded), *aligned(table)])
        if report.coverage:
            blocks.append(["Not testable from the release", *words.coverage_lines(report)])
    bindings = report.bindings.items()
    return [*blocks, [f"bound {name}: {line}" for name, evidence in bindings for line in evidence]]
