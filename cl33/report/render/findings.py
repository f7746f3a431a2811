"""The few lines that stand under each claim's verdict, in every output."""

from collections import defaultdict
from typing import NamedTuple

from cl33.catalogue import built_in_claims
from cl33.report.render import results
from cl33.report.schema import ClaimSummary, Report, Row
from cl33.report.summary import is_miss, is_threshold, question_of

YES, NO, UNKNOWN, UNCOUNTED = "yes", "no", "?", "-"
# Up to this many like results are spelt out. More are counted.
FEW = 3


class Finding(NamedTuple):
    answer: str
    label: str
    evidence: str


def findings(report: Report, summary: ClaimSummary) -> list[Finding]:
    """The essential checks come first, then the other thresholds, then the printed figures."""
    behind = set(summary.rows)
    rows = [row for row in report.rows if row.id in behind]
    if report.preview:
        return [finding(row, rows) for row in rows]
    if not any(row.expected and row.measured is not None for row in rows):
        return []  # The verdict and its caveat say it all.
    groups = defaultdict(list)
    for row in sorted(rows, key=_rank):
        alone = is_threshold(row) or question_of(row)
        kind = (row.claim, row.expected) if alone else None
        groups[kind, results.whose(row), results.verdict(row)].append(row)
    found = []
    for (kind, _, _), group in groups.items():
        if kind and len(group) > 1:
            found.append(_one_check(group, rows))
        elif len(group) <= FEW:
            found += [finding(row, rows) for row in group]
        else:
            found.append(_many_figures(group))
    return found


def finding(row: Row, among: list[Row]) -> Finding:
    place = results.where(row, among)
    figure = results.measured(row) + (f" ({place})" if place else "")
    if row.covered:
        figure += f" on {row.covered}"
    elif row.interval and (is_threshold(row) or row.verdict == "reported"):
        figure += f" (95 %: {results.interval(row)})"
    return Finding(_answer(row), results.label(row), _evidence(row, figure))


def _answer(row: Row) -> str:
    if row.cannot_fail or row.verdict == "reported":
        return UNCOUNTED
    return YES if row.verdict == "pass" else NO if is_miss(row) else UNKNOWN


def _evidence(row: Row, figure: str) -> str:
    if row.cannot_fail:
        return "it cannot fail here, so it is not counted as a pass"
    if row.measured is None or row.verdict == "error":
        return "could not be measured" if row.verdict != "unmeasured" else "not measured"
    if row.unit == "logits":
        figure = f"logits move by {figure}"
    against = (
        f"{results.whose(row).removeprefix('the ')}: {results.target(row)}" if row.expected else ""
    )
    if is_threshold(row) and not results.is_file(row):
        against = row.expected.replace("≥", "needs at least").replace("≤", "limit")
    undecided = "inconclusive" if row.verdict == "inconclusive" else ""
    return "; ".join(filter(None, (figure, against, undecided)))


def _one_check(group: list[Row], among: list[Row]) -> Finding:
    """One threshold, met or missed alike on several checkpoints, slices, sources or devices."""
    first = group[0]
    if len(group) > FEW:
        values = [row.measured or 0.0 for row in group]
        worst = min(values) if first.high is None else max(values)
        figures = f"{worst:.3g} at worst, of {len(group)} results"
    else:
        places = (", ".join(filter(None, (row.of, results.where(row, among)))) for row in group)
        figures = ", ".join(
            results.measured(row) + (f" ({place})" if place else "")
            for row, place in zip(group, places, strict=True)
        )
    if covered := dict.fromkeys(filter(None, (row.covered for row in group))):
        figures += f" on {' and '.join(covered)}"
    name = results.label(first.model_copy(update={"of": None}))
    return Finding(_answer(first), name, _evidence(first, figures))


def _many_figures(group: list[Row]) -> Finding:
    """Printed figures that have the same source and the same verdict."""
    first = group[0]
    outcome = {"pass": "match", "fail": "differ from", "error": "could not be held against"}.get(
        first.verdict, f"are {first.verdict}:"
    )
    listed = ", ".join(map(results.target, group[: FEW if first.verdict == "pass" else FEW - 1]))
    name = f"{len(group)} figures of {results.whose(first)}"
    return Finding(_answer(first), name, f"{outcome} {listed}, ...")


def _rank(row: Row) -> tuple[int, bool]:
    questions = [claim.essential for claim in built_in_claims().values()]
    question = question_of(row)
    return (
        (questions.index(question), False) if question else (len(questions), not is_threshold(row))
    )
