"""The sentences about a whole run that the terminal, the Markdown and the page share."""

from collections import Counter, defaultdict

from cl33.bundle.release import PUBLISHED, REFERENCE
from cl33.catalogue import CLAIM_1, GRID, KINDS, Kind
from cl33.report.render import controls, results
from cl33.report.schema import ClaimSummary, Report, Row
from cl33.report.summary import (
    HEADLINES,
    entry_key,
    is_own_figure,
    is_selection,
    part_of,
    summarise,
)

TITLE = "One Object: Memory, Navigation, and Reportability in an Operator-Only Language Model"
AUTHOR = "G. Sutherland"
DOI = "10.5281/zenodo.22684392"

HEADINGS: dict[Kind, str] = {
    "integrity": "Integrity",
    "measurement": "Measurements",
    "control": "Controls (our protocol; they inform, and are never a pass)",
    "experiment": "Experiments (our protocols, for results that the release leaves out)",
    "witness": "The author's own scripts (their figures, not ours)",
    "arithmetic": "Arithmetic on the model card's figures (no weights involved)",
}
CLAIMS_FIRST: tuple[Kind, ...] = (
    "measurement",
    "control",
    "experiment",
    "witness",
    "integrity",
    "arithmetic",
)
COLUMNS = (
    *("claim", "entry", "expected", "allowance", "held against"),
    *("measured", "95 % interval", "verdict", "device"),
)
NOT_THE_PAPER = "The paper's own weights are audited by --bundle published."
UNJUDGED = ("reported", "unmeasured")
_PREDICATES = {"partly holds": "only partly holds", "not settled": "is not settled"}


def cells(row: Row) -> tuple[str, ...]:
    """One cell for each of COLUMNS."""
    measured = (results.measured(row) or "-") + (f" on {row.covered}" if row.covered else "")
    return (
        *(row.claim, entry_key(row), results.expected(row) or "-"),
        *(results.allowance(row), results.whose(row)),
        *(measured, results.interval(row), results.verdict(row), row.device),
    )


def sections(report: Report, order: tuple[Kind, ...] = KINDS) -> dict[str, list[Row]]:
    found = {HEADINGS[kind]: [row for row in report.rows if row.kind == kind] for kind in order}
    return {heading: rows for heading, rows in found.items() if rows}


def which_weights(report: Report) -> str:
    """Says whose weights were audited, so that no reader takes ours for the paper's."""
    bundle = report.bundle
    pinned = f"{bundle.repository} at {(bundle.revision or '')[:7]}"
    nothing = "This run reproduces nothing of the paper."
    if not bundle.has_operators:
        models = listed(list(report.bindings) or ["a plain model"])
        return f"Weights: {models}, with no operators. {nothing}"
    if bundle.is_published_release:
        weights = f"the published release, {pinned}, checked against our pinned hashes."
    elif bundle.name == PUBLISHED:
        return f"Weights: {pinned} was asked for, but no intact weights of it were read."
    elif bundle.name == REFERENCE:
        return f"Weights: our own small model, not the paper's. {nothing}"
    elif bundle.differences_from_pins:
        weights = f"the folder {bundle.name}, not the published release, though named like it."
    else:
        return f"Weights: the folder {bundle.name}, not the published release. {nothing}"
    tested = any(row.basis == "paper" and part_of(row) in HEADLINES for row in report.rows)
    if not tested and not (bundle.ledger == PUBLISHED and is_selection(report)):
        weights += " None of the paper's figures for Claim 1 or Claim 2 was under test."
    return f"Weights: {weights}"


def selected_summaries(report: Report) -> list[ClaimSummary]:
    """The claims to print: all of them for a whole run, and for a selection those it touched."""
    touched = {part_of(row) for row in report.rows}
    selection = is_selection(report)
    return [one for one in summarise(report) if not selection or one.claim in touched]


def for_scale(report: Report, summary: ClaimSummary) -> str:
    """What our recorded small models give for Claim 1 or §3.2, if the report has that."""
    recorded, ratios = report.training_controls, report.grid_control
    if summary.claim == GRID and summary.rows and ratios.keys() >= {"scan_pinned", "scan_shuffled"}:
        return (
            "For scale, on our model that navigates by its scan: held still"
            f" {ratios['scan_pinned']:,.0f}×, shuffled {ratios['scan_shuffled']:,.0f}×."
        )
    if summary.claim != CLAIM_1 or not summary.rows or not recorded:
        return ""
    return controls.ablation_spread(recorded) or ""


def verdict_sentence(report: Report) -> str:
    """The run's last word. It is PASS only if Claim 1, Claim 2 and all else judged hold."""
    judged = [one for one in selected_summaries(report) if one.verdict not in UNJUDGED]
    verdicts = Counter(row.verdict for row in report.rows)
    claims = _claims_sentence(judged)
    if verdicts["fail"]:
        also = f", and {verdicts['error']} could not be measured" if verdicts["error"] else ""
        return f"FAIL: {counted(verdicts['fail'], 'result')} failed{also}. {claims}".strip()
    if verdicts["error"]:
        unmeasured = counted(verdicts["error"], "result")
        return f"NO VERDICT: {unmeasured} could not be measured. {claims}".strip()
    if report.problems:
        return f"FAIL: {'; '.join(report.problems)}. {claims}".strip()
    if report.preview:
        return "PREVIEW: these figures are of a few rows, and settle nothing. Run without --quick."
    if not judged:
        return "Nothing failed, but no claim was measured against an expected value."
    cautions = len({row.caution for row in report.rows if row.caution})
    claims += f" Note {counted(cautions, 'caution')}." if cautions else ""
    if any(one.verdict != "holds" for one in judged):
        return f"Nothing failed, but {claims}"
    whole = set(HEADLINES) <= {one.claim for one in judged}
    whole = whole or not (report.bundle.has_operators or is_selection(report))
    return f"PASS: {claims}" if whole else f"Nothing failed in this selection: {claims}"


def _claims_sentence(summaries: list[ClaimSummary]) -> str:
    """For example, "Claim 1 and §3.2 only partly hold; Claim 2 holds." The worst comes first."""
    order = ("does not hold", "partly holds", "not settled", "holds")
    names = defaultdict(list)
    for one in sorted(summaries, key=lambda one: order.index(one.verdict)):
        predicate = _PREDICATES.get(one.verdict, one.verdict)
        limited = one.verdict == "holds" and one.caveats
        names[predicate + (" with a caveat" if limited else "")].append(one.claim)
    clauses = []
    for predicate, claims in names.items():
        if len(claims) > 1:
            for singular, plural in (("does", "do"), ("holds", "hold"), ("is ", "are ")):
                predicate = predicate.replace(singular, plural)
        clauses.append(f"{listed(claims)} {predicate}")
    return "; ".join(clauses) + "." * bool(clauses)


def tallies(report: Report) -> list[str]:
    """Counts of what decides no claim. Each count has one kind of expected value."""
    rows = [row for row in report.rows if row.expected and row.verdict != "reported"]
    own = [row for row in rows if row.kind != "integrity" and is_own_figure(row)]
    groups = {
        "Files intact": [row for row in rows if results.is_file(row) and row.of],
        "Own frozen figures unchanged": own,
        "Model card's arithmetic right": [row for row in rows if row.kind == "arithmetic"],
        "Author's scripts match the model card": [
            row for row in rows if row.kind == "witness" and row.basis == "paper"
        ],
        "Author's scripts agree with us": [
            row for row in rows if row.kind == "witness" and row.basis != "paper"
        ],
    }
    lines = []
    for name, group in groups.items():
        verdicts = Counter(row.verdict for row in group)
        # What could not be looked at, after a failed download say, is not counted against anyone.
        unchecked = verdicts["error"] + verdicts["unmeasured"]
        if checked := len(group) - unchecked:
            rest = f", and {unchecked} not checked" if unchecked else ""
            lines.append(f"{name}: {verdicts['pass']} of {checked}{rest}.")
    return lines


def untestable(report: Report) -> list[str]:
    count = len(report.coverage)
    return [f"Not testable from the release: {counted(count, 'claim')}."] if count else []


def explanations(report: Report, *labels: str, in_words: bool = False) -> list[str]:
    """The causes of the given verdicts, and cautions. Results that share a cause share a line.

    A result is named by its id, which -k takes, or with `in_words` by its label.
    """
    labels = labels or ("fail", "error", "caution", "inconclusive", "not-replicated", *UNJUDGED)
    groups = defaultdict(list)
    for row in report.rows:
        for label, text in ((row.verdict, row.detail), ("caution", row.caution)):
            if text and label in labels:
                groups[label, text].append(results.label(row) if in_words else row.id)
    ranked = sorted(groups, key=lambda key: labels.index(key[0]))
    return [f"{label}: {_named(groups[label, text])}: {text}" for label, text in ranked]


def failures(report: Report, in_words: bool = False) -> list[str]:
    """Everything that fails the run, and what to try before blaming the paper."""
    lines = explanations(report, "fail", "error", in_words=in_words)
    lines += filter(_is_regression, report.notes)
    lines += [f"problem: {problem}" for problem in report.problems]
    missed = any(row.verdict == "fail" and row.kind == "measurement" for row in report.rows)
    if missed and report.bundle.is_published_release and not report.witness:
        lines.append(
            "before you blame the paper: run again with --witness, which shows whether the author's"
            " scripts agree with us, and with the author's torch 2.10.0 and transformers 5.5.0"
        )
    return lines


def remarks(report: Report) -> list[str]:
    """What a reader should know about the run, though it fails nothing."""
    bundle = report.bundle
    lines = [note for note in report.notes if not _is_regression(note)]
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


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _named(ids: list[str]) -> str:
    return ", ".join(ids) if len(ids) < 3 else f"{ids[0]} and {len(ids) - 1} more"


def _is_regression(note: str) -> bool:
    return note.startswith("regression: ")
