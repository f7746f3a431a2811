"""What opens every report: whose weights, each claim's verdict, what moved, and what failed."""

from collections import Counter, defaultdict

from cl33.bundle.release import PUBLISHED, REFERENCE
from cl33.catalogue import CLAIM_1, CLAIM_2, GRID, STUDIES
from cl33.measure.figure import ABSOLUTE_DRIFT
from cl33.report import controls, wording
from cl33.report.document import Block, Cells, Heading, Items, Paragraph, Table
from cl33.report.schema import SUTHERLAND, Report, Row
from cl33.report.wording import counted

COLUMNS = ("figure", "measured", "expected", "")
UNTESTABLE = "Not testable from the release"
FEW = 3  # More passes of one threshold than this share a line.
FEW_NOTES = 5


def opening(report: Report) -> list[Block]:
    blocks: list[Block] = [Paragraph(_which_weights(report), "strong")]
    if report.paper:
        return [*blocks, Paragraph(f"Paper: {report.paper}.")]
    borrowed = f"The claims tested here are those that {SUTHERLAND}, makes for its own model."
    return blocks + [Paragraph(borrowed, "guide")] * _tests_sutherlands_claims(report)


def _tests_sutherlands_claims(report: Report) -> bool:
    has_them = report.bundle.has_operators and bool({CLAIM_1, CLAIM_2} & report.needs.keys())
    return has_them and report.paper in ("", SUTHERLAND)


def _which_weights(report: Report) -> str:
    """Says whose weights were audited, so that no reader takes them for the paper's."""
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
    elif _tests_sutherlands_claims(report):
        return f"Weights: the folder {bundle.name}. {nothing}."
    else:
        return f"Weights: the folder {bundle.name}."
    edited = " The ledger is not the one that we ship." * (not bundle.is_published_ledger)
    return f"Weights: {weights}{edited}"


def claims(report: Report, brief: bool) -> list[Block]:
    """A selection shows only the claims that it touched. `brief` counts the figures as stated."""
    blocks: list[Block] = []
    for one in report.summary:
        rows = [row for row in report.rows if row.part == one.claim and _is_claimed(row)]
        if not report.is_selection and any(row.bears_on_claim for row in rows):
            # Frozen figures that have not moved are counted at the end.
            rows = [r for r in rows if r.bears_on_claim or _mark(r) or r.claim == "transcript.top1"]
        needs = [*report.needs.get(one.claim, ())]
        rows.sort(key=lambda row: needs.index(row.claim) if row.claim in needs else len(needs))
        if not (rows or (needs and not report.is_selection and one.verdict in wording.VERDICTS)):
            continue
        minor = [r for r in rows if r.verdict == "pass" and r.claim not in needs and brief]
        minor = minor if len(minor) > FEW else []
        lines = _findings(report, [row for row in rows if row not in minor])
        lines += [(counted(len(minor), "more figure"), "each as expected", "", "")] * bool(minor)
        blocks += [
            Heading(one.claim, one.statement, wording.verdict(one)),
            Table(COLUMNS, lines, True),
        ]
        blocks += [Paragraph(f"({'; '.join(one.caveats)})", "aside")] * bool(one.caveats)
    return blocks


def studies(report: Report) -> list[Block]:
    if not (rows := [row for row in report.rows if row.kind in STUDIES and not _is_claimed(row)]):
        return []
    scales = (
        controls.for_scale(report, part) for part in (CLAIM_1, GRID) if not report.is_selection
    )
    return [
        Heading("Studies: our own protocols, which decide no claim"),
        Table(("study", "measured", "expected", ""), _findings(report, rows)),
        *(Paragraph(text, "aside") for text in scales if text),
    ]


def _is_claimed(row: Row) -> bool:
    return row.kind == "measurement" or (row.kind == "experiment" and row.bears_on_claim)


def _findings(report: Report, rows: list[Row]) -> list[Cells]:
    """A GPU's result gets a line only if it ended otherwise than the CPU's."""
    rows = [*{(row.key, row.variant, _mark(row)): row for row in reversed(rows)}.values()][::-1]
    groups = defaultdict(list)
    lines: list[Cells] = []
    for row in rows:
        is_alike = row.is_threshold and row.verdict == "pass" and not _mark(row)
        key = (row.claim, row.expected, row.checkpoint, row.slice) if is_alike else row.id
        groups[key].append(row)
    for group in groups.values():
        shown = [(row, wording.finding(row)) for row in group]
        if len(group) > FEW:
            pick = min if group[0].high is None else max
            worst = pick(group, key=lambda row: row.measured or 0)
            figure = f"{wording.measured(worst)} at worst, of {len(group)}"
            shown = [(worst.model_copy(update={"of": None}), figure)]
        for row, figure in shown:
            against = wording.against(row, report.bundle.is_published_ledger)
            lines.append((wording.label(row, rows), figure, against, _mark(row)))
    return lines


def _mark(row: Row) -> str:
    if row.verdict in ("error", "inconclusive"):
        return row.verdict.upper()
    if row.meets_claim is False or row.verdict == "not-replicated":
        return "MISSED"
    return "" if row.verdict != "fail" else "FAILED" if row.own_detail else "moved"


def gate(report: Report) -> list[Block]:
    """Shows what differs from the baseline, apart from the claims' verdicts."""
    if not (found := report.comparison):
        return []
    lines = []
    for row in (row for row in report.rows if row.id in found.moved):
        was, drift = found.moved[row.id]
        is_absolute = row.unit in ABSOLUTE_DRIFT or not was
        allowed = f"±{drift:g}" if is_absolute else f"±{100 * drift / abs(was):.2g} %"
        figures = wording.figure_text(was, row.unit, row.expected), wording.measured(row)
        lines.append((wording.label(row, report.rows), *figures, allowed))
    others = {name: text for name, text in found.regressions.items() if name not in found.moved}
    told = [f"regression: {name}: {text}" for name, text in others.items()]
    told += [f"changed: {line}" for line in found.changes]
    told += [f"not compared: {', '.join(found.not_compared)}"] * bool(found.not_compared)
    moved = f"{len(lines)} of {counted(found.compared, 'figure')} moved"
    return [
        Heading(f"Against {found.baseline}: {moved}"),
        *[Table(("", "was", "now", "allowed"), lines)] * bool(lines),
        Items(told),
        *[Paragraph("To accept them:", command=found.accept)] * bool(found.regressions),
    ]


def causes(report: Report, *labels: str) -> list[str]:
    """Gives the causes of some verdicts, or the cautions. Results with one cause share a line."""
    groups = defaultdict(list)
    for label in labels:
        for row in report.rows:
            text = row.caution if label == "caution" else row.own_detail * (row.verdict == label)
            groups[label, text].append(row.id)
    named = {
        key: ", ".join(ids) if len(ids) < 3 else f"{ids[0]} and {len(ids) - 1} more"
        for key, ids in groups.items()
    }
    return [f"{label}: {ids}: {text}" for (label, text), ids in named.items() if text]


def failures(report: Report) -> list[str]:
    """Lists what fails the run, but for the gate, and what to try before blaming the paper."""
    lines = causes(report, "fail", "error")
    for problem in report.problems:
        if not (report.comparison and problem.startswith("regression: ")):
            lines.append(f"problem: {problem}")
    missed = any(row.verdict == "fail" and row.kind == "measurement" for row in report.rows)
    if missed and report.bundle.is_published_release and not report.witness:
        lines.append(
            "before you blame the paper: run again with --witness, which shows whether the author's"
            " scripts agree with us, and with the author's torch 2.10.0 and transformers 5.5.0"
        )
    return lines


def notes(report: Report, verbose: bool) -> list[str]:
    """Lists what a reader should know, though it fails nothing. No failure's cause is repeated."""
    bundle, told = report.bundle, "\n".join(failures(report))
    lines = causes(report, "caution", "inconclusive")
    lines += [note for note in report.notes if note not in told]
    if differences := bundle.differences_from_pins:
        lines.append(wording.differences_from_pins(differences, verbose))
    are_named = verbose or len(bundle.unchecked) <= FEW
    if bundle.unchecked and any(map(wording.is_file, report.rows)) and are_named:
        lines.append(f"files not checked: {', '.join(bundle.unchecked)}")
    if verbose or report.is_selection:
        lines += causes(report, "not-replicated", "unmeasured", "reported")
    if not verbose and len(lines) > FEW_NOTES:
        lines[FEW_NOTES:] = [f"Other notes: {len(lines) - FEW_NOTES}, which -v shows."]
    return lines


def tallies(report: Report) -> str:
    """Counts what decides no claim. What could not be looked at is not counted against anyone."""
    rows = [row for row in report.rows if row.expected and row.verdict != "reported"]
    files = [row for row in rows if wording.is_file(row) and row.of]
    frozen = [row for row in rows if row.kind != "integrity" and row.is_frozen_figure]
    groups = {
        ("Files", "intact"): files,
        ("Frozen figures", "unchanged"): frozen,
        ("Card's arithmetic", "right"): [row for row in rows if row.kind == "arithmetic"],
        ("Author's scripts", "agree"): [row for row in rows if row.kind == "witness"],
    }
    counts = []
    for (name, good), group in groups.items():
        checked = [row for row in group if row.verdict not in ("error", "unmeasured")]
        unchecked = len(group) - len(checked)
        if group is files:
            unchecked = len({*report.bundle.unchecked} - {row.of for row in checked})
        if checked:
            passed = sum(_mark(row) in ("", "moved") for row in checked)
            rest = f", {unchecked} not checked" * bool(unchecked)
            counts.append(f"{name}: {passed} of {len(checked)} {good}{rest}.")
    if not report.is_selection and report.coverage:
        counts.append(f"{UNTESTABLE}: {counted(len(report.coverage), 'claim')}.")
    return " ".join(counts)


def outcome(report: Report) -> str:
    """Says why the run failed, or why it did not though a claim has not passed."""
    count = Counter(row.verdict for row in report.rows)
    found = [f"{counted(count['fail'], 'test')} failed"] * bool(count["fail"])
    found += [f"{counted(count['error'], 'test')} could not measure"] * bool(count["error"])
    if report.problems:
        found.append(f"{counted(len(report.problems), 'check')} of the whole run failed")
    if found:
        return f"The run did not pass: {', and '.join(found)}."
    if report.preview:
        return "PREVIEW: these figures are of a few rows. Run without --quick."
    verdicts = {one.verdict for one in report.summary}
    why = ["a FAIL is a declared miss"] * ("does not hold" in verdicts)
    why += ["NOT SETTLED fails no test"] * ("not settled" in verdicts)
    return f"It exits 0, as {' and '.join(why)}. --strict would fail it." * bool(why)
