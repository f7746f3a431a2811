"""The lines under each claim's verdict, which the terminal, the Markdown and the page share."""

from collections import defaultdict
from typing import NamedTuple

from cl33.catalogue import STUDIES
from cl33.measure.intervals import Combined, value_of
from cl33.report.render import results
from cl33.report.schema import ClaimSummary, Report, Row

# More passes of one threshold than this share a line.
FEW = 3
PER_SOURCE = "transcript.top1"


class Finding(NamedTuple):
    label: str
    measured: str
    against: str
    mark: str  # Empty if all is well.


def claim_blocks(report: Report) -> list[tuple[ClaimSummary, list[Finding]]]:
    """Returns each claim with its lines. A selection shows only the claims that it touched."""
    blocks = []
    for summary in report.summary:
        rows = [row for row in report.rows if row.part == summary.claim and _is_claimed(row)]
        if not report.is_selection and any(row.bears_on_claim for row in rows):
            # Frozen figures that have not moved are counted at the end.
            rows = [row for row in rows if _is_news(row)]
        needs = [*report.needs.get(summary.claim, ())]
        rows.sort(key=lambda row: needs.index(row.claim) if row.claim in needs else len(needs))
        if rows or (needs and not report.is_selection):
            blocks.append((summary, findings(report, rows)))
    return blocks


def studies(report: Report) -> list[Finding]:
    rows = [row for row in report.rows if row.kind in STUDIES and not _is_claimed(row)]
    return findings(report, rows)


def _is_claimed(row: Row) -> bool:
    return row.kind == "measurement" or (row.kind == "experiment" and row.bears_on_claim)


def _is_news(row: Row) -> bool:
    return row.bears_on_claim or row.verdict != "pass" or row.claim == PER_SOURCE


def findings(report: Report, rows: list[Row]) -> list[Finding]:
    """A GPU's result gets a line only if it ended otherwise than the CPU's."""
    rows = [*{(row.key, row.variant, _mark(row)): row for row in reversed(rows)}.values()][::-1]
    groups = defaultdict(list)
    for row in rows:
        is_alike = row.is_threshold and row.verdict == "pass" and not _mark(row)
        alike = (row.claim, row.expected, row.checkpoint, row.slice)
        groups[alike if is_alike else row.id].append(row)

    found = []
    for group in groups.values():
        more = ""
        if len(group) > FEW:
            worst = (min if group[0].high is None else max)(
                group, key=lambda row: row.measured or 0
            )
            group, more = [worst.model_copy(update={"of": None})], f" at worst, of {len(group)}"
        for row in group:
            place = results.where(row, rows)
            label = results.label(row) + f" ({place})" * bool(place)
            against = results.against(row, report.bundle.is_published_ledger)
            figure = results.measured(row) + more if more else _figure(row)
            found.append(Finding(label, figure, against, _mark(row)))
    return found


def _figure(row: Row) -> str:
    if row.measured is None:
        return "" if row.meets_claim is not None else "not measured"
    text = results.measured(row)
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


def _mark(row: Row) -> str:
    if row.verdict in ("error", "inconclusive"):
        return row.verdict.upper()
    if row.meets_claim is False or row.verdict == "not-replicated":
        return "MISSED"
    return "FAILED" if row.verdict == "fail" else ""
