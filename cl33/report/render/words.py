"""The wording that the terminal, Markdown and the page share."""

from collections import defaultdict

from cl33.report.notation import figure_text
from cl33.report.schema import KINDS, Kind, Report, Row

HEADINGS: dict[Kind, str] = {
    "integrity": "Integrity",
    "measurement": "Measurements",
    "control": "Controls (our protocol; they inform, and are never a pass)",
    "experiment": "Experiments (our protocols, for results that the release leaves out)",
    "witness": "The author's own scripts (their figures, not ours)",
    "arithmetic": "Arithmetic on the paper's card (no weights involved)",
}
CLAIMS_FIRST: tuple[Kind, ...] = (
    "measurement",
    "control",
    "experiment",
    "witness",
    "integrity",
    "arithmetic",
)
BASES = {
    "paper": "the paper's figure",
    "frozen": "own frozen figure",
    "ours": "ours",
}
COLUMNS = ("claim", "row", "expected", "measured", "95 % interval", "verdict", "device")
NOT_THE_PAPER = "The paper's own weights are audited by --bundle published."


def cells(row: Row) -> tuple[str, ...]:
    """One for each of COLUMNS."""
    expected = row.expected
    measured = "" if row.measured is None else figure_text(row.measured, row.unit, expected)
    if row.claim == "integrity.manifest":
        expected = "its hash" if row.of else "none"
        measured = {"pass": "matches" if row.of else "none", "fail": "differs"}.get(row.verdict, "")
    interval = " to ".join(figure_text(end, row.unit).rstrip("×") for end in row.interval or ())
    key = row.id.removesuffix(f"-{row.device}")
    return row.claim, key, expected or "-", measured or "-", interval, row.verdict, row.device


def sections(report: Report, order: tuple[Kind, ...] = KINDS) -> dict[str, list[Row]]:
    found = {HEADINGS[kind]: [row for row in report.rows if row.kind == kind] for kind in order}
    return {heading: rows for heading, rows in found.items() if rows}


def which_weights(report: Report) -> str:
    bundle = report.bundle
    pinned = f"{bundle.repository} at {(bundle.revision or '')[:7]}"
    if bundle.is_published_release:
        return f"Bundle {bundle.name}: the published release, {pinned}, by our pinned hashes."
    if bundle.name == "published":
        return f"Bundle published: {pinned} was asked for, but no intact weights of it were read."
    if bundle.name == "reference":
        return f"Bundle reference: our own small model, not the paper's. {NOT_THE_PAPER}"
    return f"Bundle {bundle.name}: a folder, not the published release. {NOT_THE_PAPER}"


def verdict_sentence(report: Report) -> str:
    verdicts = [row.verdict for row in report.rows]
    failed, errors = verdicts.count("fail"), verdicts.count("error")
    if failed:
        also = f", and {errors} could not be measured" if errors else ""
        return f"FAIL: {failed} of {len(verdicts)} rows failed{also}."
    if errors:
        return f"NO VERDICT: {errors} of {len(verdicts)} rows could not be measured."
    if report.problems:
        return f"FAIL: {'; '.join(report.problems)}."
    counts = report.counts("measurement")
    if not counts["pass"]:
        return "No row failed, but no claim was measured against an expected value."
    others = defaultdict(list)
    for row in report.rows:
        if row.kind == "measurement" and row.verdict != "pass":
            others[row.verdict].append(row.id)
    rest = "".join(f"; {verdict}: {_named(ids)}" for verdict, ids in others.items())
    return f"PASS: no row failed. {counts['pass']} of {counts.total()} measurements pass{rest}."


def tallies(report: Report) -> list[str]:
    lines = [
        f"{HEADINGS[kind].partition(' (')[0]}: "
        + ", ".join(f"{n} {verdict}" for verdict, n in report.counts(kind).most_common())
        for kind in KINDS
        if report.counts(kind)
    ]
    return lines + [f"Coverage: {len(report.coverage)} not tested"] * bool(report.coverage)


def explanations(report: Report) -> list[str]:
    """Why rows did not pass, and cautions on those that did. A shared cause is told once."""
    groups = defaultdict(list)
    for row in report.rows:
        for label, text in ((row.verdict, row.detail), ("caution", row.caution)):
            if text:
                groups[label, text].append(row.id)
    order = ("fail", "error", "caution", "inconclusive", "not-replicated")
    ranked = sorted(groups, key=lambda key: order.index(key[0]) if key[0] in order else len(order))
    return [f"{label}: {_named(groups[label, text])}: {text}" for label, text in ranked]


def _named(ids: list[str]) -> str:
    return ", ".join(ids) if len(ids) < 3 else f"{ids[0]} and {len(ids) - 1} more"


def coverage_lines(report: Report) -> list[str]:
    return [
        f"{entry.claim}: {entry.reason}" + f". To settle it: {entry.needs}" * bool(entry.needs)
        for entry in report.coverage
    ]


def remarks(report: Report) -> list[str]:
    bundle = report.bundle
    lines = [f"problem: {problem}" for problem in report.problems] + report.notes
    if bundle.unchecked:
        lines.append(f"files not checked: {', '.join(bundle.unchecked)}")
    if bundle.differences_from_pins:
        lines.append(f"differs from our pins: {'; '.join(bundle.differences_from_pins)}")
    missed = any(row.verdict == "fail" and row.kind == "measurement" for row in report.rows)
    if missed and bundle.is_published_release:
        lines.append(
            "before you blame the paper: run again with --witness, which shows whether the author's"
            " scripts agree with us, and with the author's torch 2.10.0 and transformers 5.5.0"
        )
    return lines
