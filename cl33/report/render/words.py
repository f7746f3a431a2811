"""The sentences about a whole run that the terminal, the Markdown and the page share."""

from collections import Counter, defaultdict

from cl33.bundle.release import PUBLISHED, REFERENCE
from cl33.catalogue import Kind
from cl33.report.render import results
from cl33.report.schema import SUTHERLAND, ClaimSummary, Report, Row

VERDICTS = {"holds": "PASS", "does not hold": "FAIL", "not settled": "NOT SETTLED"}
UNTESTABLE = "Not testable from the release"
HEADINGS: dict[Kind, str] = {
    "measurement": "Measurements",
    "control": "Controls (our protocols)",
    "experiment": "Experiments (our protocols, for results that the release leaves out)",
    "witness": "The author's own scripts (their figures, not ours)",
    "integrity": "Files",
    "arithmetic": "Arithmetic on the model card's figures (no weights involved)",
}
COLUMNS = ("claim", "entry", "measured", "95 % interval", "expected", "allowance", "verdict", "on")


def cells(report: Report, rows: list[Row]) -> list[tuple[str, ...]]:
    """Returns one cell for each row and each of COLUMNS."""
    return [
        (
            row.claim,
            row.id.removesuffix(f"-{row.device}"),
            ", ".join(filter(None, (results.measured(row) or "-", row.covered))),
            results.interval(row),
            results.against(row, report.bundle.is_published_ledger) or "-",
            results.allowance(row),
            "cannot fail" if row.cannot_fail else row.verdict,
            row.device,
        )
        for row in rows
    ]


def sections(report: Report) -> dict[str, list[Row]]:
    found = {
        text: [row for row in report.rows if row.kind == kind] for kind, text in HEADINGS.items()
    }
    return {heading: rows for heading, rows in found.items() if rows}


def which_weights(report: Report) -> str:
    """Says whose weights were audited, so that no reader takes ours for the paper's."""
    bundle, nothing = report.bundle, "This run says nothing about the paper's weights"
    pinned = f"{bundle.repository} at {(bundle.revision or '')[:7]}"
    if not bundle.has_operators:
        return f"Weights: {', '.join(report.bindings) or 'a plain model'}, with no operators."
    if bundle.is_published_release:
        weights = f"the paper's, {pinned}, checked against our pinned hashes."
    elif bundle.name == PUBLISHED:
        weights = f"{pinned} was asked for, but no intact weights of it were read."
    elif bundle.name == REFERENCE:
        return f"Weights: our own small model. {nothing} (--bundle published)."
    elif bundle.differences_from_pins:
        weights = f"the folder {bundle.name}, not the published release, though named like it."
    else:
        return f"Weights: the folder {bundle.name}. {nothing}."
    edited = " The ledger is not the one that we ship." * (not bundle.is_published_ledger)
    return f"Weights: {weights}{edited}"


def whose_claims(report: Report) -> str:
    if report.paper:
        return f"Paper: {report.paper}."
    borrowed = f"The claims tested here are those that {SUTHERLAND}, makes for its own model."
    return borrowed if report.bundle.has_operators else ""


def claim_verdict(summary: ClaimSummary) -> str:
    return VERDICTS.get(summary.verdict, "not claimed") + " (known)" * summary.known


def outcome(report: Report) -> str:
    """Says why the run failed, or why it did not though a claim has not passed."""
    count = Counter(row.verdict for row in report.rows)
    causes = [f"{counted(count['fail'], 'test')} failed"] * bool(count["fail"])
    causes += [f"{counted(count['error'], 'test')} could not measure"] * bool(count["error"])
    if not report.ok:
        return f"The run did not pass: {', and '.join(causes or report.problems[:1])}."
    if report.preview:
        return "PREVIEW: these figures are of a few rows. Run without --quick."
    verdicts = {one.verdict for one in report.summary}
    why = ["a FAIL is a declared miss"] * ("does not hold" in verdicts)
    why += ["NOT SETTLED is no failed test"] * ("not settled" in verdicts)
    return f"The run exits 0, as {' and '.join(why)}; --strict would fail it." * bool(why)


def tallies(report: Report) -> list[str]:
    """Counts what decides no claim. What could not be looked at is not counted against anyone."""
    rows = [row for row in report.rows if row.expected and row.verdict != "reported"]
    files = [row for row in rows if results.is_file(row) and row.of]
    frozen = [row for row in rows if row.kind != "integrity" and row.is_frozen_figure]
    groups = {
        ("Files", "intact"): files,
        ("Frozen figures", "unchanged"): frozen,
        ("Card's arithmetic", "right"): [row for row in rows if row.kind == "arithmetic"],
        ("Author's scripts", "agree"): [row for row in rows if row.kind == "witness"],
    }
    lines = []
    for (name, good), group in groups.items():
        checked = [row for row in group if row.verdict not in ("error", "unmeasured")]
        unchecked = len(group) - len(checked)
        if group is files:
            unchecked = len({*report.bundle.unchecked} - {row.of for row in checked})
        if checked:
            passed = sum(row.verdict == "pass" for row in checked)
            rest = f", {unchecked} not checked" * bool(unchecked)
            lines.append(f"{name}: {passed} of {len(checked)} {good}{rest}.")
    return lines


def explanations(report: Report, *labels: str) -> list[str]:
    """Gives the causes of some verdicts, or the cautions. Results with one cause share a line."""
    groups = defaultdict(list)
    for label in labels:
        for row in report.rows:
            text = row.caution if label == "caution" else row.detail * (row.verdict == label)
            groups[label, text].append(row.id)
    return [f"{label}: {_named(ids)}: {text}" for (label, text), ids in groups.items() if text]


def failures(report: Report) -> list[str]:
    """Lists everything that fails the run, and what to try before blaming the paper."""
    lines = explanations(report, "fail", "error") + [f"problem: {one}" for one in report.problems]
    missed = any(row.verdict == "fail" and row.kind == "measurement" for row in report.rows)
    if missed and report.bundle.is_published_release and not report.witness:
        lines.append(
            "before you blame the paper: run again with --witness, which shows whether the author's"
            " scripts agree with us, and with the author's torch 2.10.0 and transformers 5.5.0"
        )
    return lines


def remarks(report: Report) -> list[str]:
    """Lists what a reader should know about the run, though it fails nothing."""
    bundle, lines = report.bundle, list(report.notes)
    if bundle.differences_from_pins:
        lines.append(f"differs from our pins: {'; '.join(bundle.differences_from_pins)}")
    if bundle.unchecked and any(map(results.is_file, report.rows)):
        lines.append(f"files not checked: {', '.join(bundle.unchecked)}")
    return lines


def coverage_lines(report: Report) -> list[str]:
    return [
        f"{entry.claim}: {entry.reason}" + f". To settle it: {entry.needs}" * bool(entry.needs)
        for entry in report.coverage
    ]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _named(ids: list[str]) -> str:
    return ", ".join(ids) if len(ids) < 3 else f"{ids[0]} and {len(ids) - 1} more"
