"""The documents of an audit and of a ledger: the summary, and then a fold for each part."""

from contextlib import suppress
from pathlib import Path

from cl33.bundle.damage import WEIGHT_SUFFIXES
from cl33.bundle.files import write_text
from cl33.catalogue import CLAIM_1, CLAIM_2, GRID, MEASURING, STUDIES
from cl33.errors import AuditError
from cl33.report import controls, summary, wording
from cl33.report.document import (
    Block,
    Code,
    Fold,
    Heading,
    Items,
    Paragraph,
    Reading,
    Table,
    to_markdown,
    to_page,
    to_terminal,
)
from cl33.report.files import write_report
from cl33.report.plots import make_plots
from cl33.report.schema import STATEMENTS, Passage, Report, Row

# What a reader who has never seen the paper needs in order to read each part.
GUIDES = {
    CLAIM_1: "The model's transformer may emit nothing but operators, in three streams: Bs, Bq and"
    " Bk. If they are the only path, zeroing Bs should wreck the model, and a text that is given"
    " another text's operators should give that other text's output. Perplexity is how unsure the"
    " model is of the next token, so lower is better.",
    CLAIM_2: "A small network, the probe, sees the operators of one position and names the token"
    " that stood there. Top-1 is the share of positions at which it is right.",
    GRID: "The operators stay intact, and one later part of the model is cut. A perplexity ratio"
    " near 1 means that the model does not lean on that part.",
}
ABOUT = STATEMENTS | {
    "Scripts": "The author's own, so the figures are theirs and not ours",
    "Arithmetic": "On the model card's figures, with no weights involved",
}
COLUMNS = ("claim", "entry", "measured", "95 % interval", "expected", "allowance", "verdict", "on")
_VERSIONS = ("cl33", "python", "torch", "transformers", "numpy")


def terminal_lines(report: Report, verbose: bool = False) -> list[str]:
    hints = [summary.tallies(report)]
    has_studies = report.is_selection or any(row.kind in STUDIES for row in report.rows)
    if report.bundle.has_operators and not has_studies:
        hints.append("Our controls: --studies.")
    if not verbose:
        hints.append("Every figure: -v.")
    ending = Paragraph(" ".join(hints).strip())
    blocks = [*summary.opening(report), *summary.studies(report), *summary.claims(report, False)]
    blocks += [*summary.gate(report), Items(summary.notes(report, verbose)), ending]
    blocks += [Items(summary.failures(report)), Paragraph(summary.outcome(report))]
    return to_terminal(blocks + (_folds(report) if verbose else []), verbose)


def review(report: Report, brief: bool) -> list[Block]:
    """The summary with what a reader needs in order to repeat the run, and the rest folded."""
    bundle, environment = report.bundle, report.environment.items()
    alerts = summary.failures(report) + summary.causes(report, "caution")
    if brief and len(alerts) > summary.FEW:
        alerts[summary.FEW :] = [f"And {len(alerts) - summary.FEW} more, below."]
    weights = (
        f"{name} {sha}" for name, sha in bundle.files.items() if name.endswith(WEIGHT_SUFFIXES)
    )
    versions = (
        f"{name} {one}" for name, one in environment if name.startswith((*_VERSIONS, "device "))
    )
    revision = f"{bundle.repository} at {bundle.revision}. " * bool(bundle.revision)
    facts = [
        f"{summary.tallies(report)} {summary.outcome(report)}".strip(),
        f"{revision}Ledger: {bundle.ledger} {bundle.ledger_sha256[:12]}",
        f"SHA-256 of the weights: {', '.join(weights) or 'none were read'}",
        f"Versions: {', '.join(versions)}",
    ]
    return [
        Heading(f"Claim audit of {bundle.name}", level=1),
        *summary.opening(report),
        *summary.claims(report, brief),
        *summary.gate(report),
        Items([*alerts, *filter(None, facts)]),
        Paragraph("To repeat the run:", command=report.command or "not recorded"),
        *_folds(report),
        Fold("Failures and notes", [Items(summary.failures(report) + summary.notes(report, True))]),
    ]


def _folds(report: Report) -> list[Block]:
    parts: dict[str, list[Row]] = {part: [] for part in STATEMENTS}
    for row in report.rows:
        parts.setdefault(row.part or "Files", []).append(row)
    plots, folds = make_plots(report), []
    for part, rows in ((part, rows) for part, rows in parts.items() if rows):
        blocks: list[Block] = [Paragraph(GUIDES[part], "guide")] if part in GUIDES else []
        blocks += plots.get(part, [])
        blocks += [_reading(report.passage)] if report.passage and part == CLAIM_2 else []
        blocks += _table(report, [row for row in rows if row.kind not in STUDIES])
        if ours := [row for row in rows if row.kind in STUDIES]:
            scale = controls.for_scale(report, part)
            blocks += [Paragraph(f"By our own protocols. {scale}".strip()), *_table(report, ours)]
        title = part + f": {ABOUT.get(part)}" * (part in ABOUT)
        folds.append(Fold(title, blocks, any(row.kind in MEASURING for row in rows)))
    if (recorded := report.training_controls) and not report.is_selection:
        folds.append(Fold(controls.HEADING, controls.blocks(recorded)))
    if report.coverage and not report.is_selection:
        lines = [
            f"{one.claim}: {one.reason}" + f". To settle it: {one.needs}" * bool(one.needs)
            for one in report.coverage
        ]
        folds.append(Fold(summary.UNTESTABLE, [Items(lines)]))
    for command, output in report.witness.items():
        folds.append(Fold(f"The output of {command}", [Code(output)]))
    for name, evidence in report.bindings.items():
        folds.append(Fold(f"How {name} was run", [Items(evidence)]))
    facts = report.bundle.files | {"the ledger": report.bundle.ledger_sha256} | report.environment
    lines = [f"{name} {one}" for name, one in facts.items()]
    return [*folds, Fold("Hashes and versions", [Items(lines)])]


def _table(report: Report, rows: list[Row]) -> list[Block]:
    lines = [
        (
            row.claim,
            row.id.removesuffix(f"-{row.device}"),
            ", ".join(filter(None, (wording.measured(row) or "-", row.covered))),
            wording.interval(row),
            wording.against(row, report.bundle.is_published_ledger) or "-",
            wording.allowance(row),
            "cannot fail" if row.cannot_fail else row.verdict,
            row.device,
        )
        for row in rows
    ]
    return [Table(COLUMNS, lines)] * bool(lines)


def _reading(passage: Passage) -> Reading:
    def spelt(token: int) -> str:
        return passage.spellings.get(token, f" {token}")

    pairs = zip(passage.ids, passage.predictions, strict=False)
    unknown = " The model's tokenizer is unknown or could not be loaded, so these are token ids."
    return Reading(
        "A passage, read back from the operators",
        f"The start of the first held-out row ({passage.source}). In a box, the true token is"
        f" struck out and the probe's reading follows.{unknown * (not passage.spellings)}",
        [(spelt(token), None if guess == token else spelt(guess)) for token, guess in pairs],
    )


def write_outputs(
    report: Report, json: Path | None, markdown: Path | None, html: Path | None
) -> None:
    """Writes each output that has a path."""
    if html and (passage := report.passage) and passage.is_gpt2 and not passage.spellings:
        from cl33.text.tokenizer import spell

        with suppress(AuditError):  # Without the tokenizer the page shows ids, and says so.
            tokens = sorted({*passage.ids, *passage.predictions})
            passage.spellings = {token: spell(token) for token in tokens}
    if json:
        write_report(report, json)
    if markdown:
        write_text(markdown, to_markdown(review(report, brief=True)))
    if html:
        write_text(html, to_page(review(report, brief=False)))


def listing(rows: list[Row], is_papers: bool, verbose: bool) -> list[Block]:
    """The claims of a ledger, from results that have not been measured. Thresholds come first."""
    parts: dict[str, list[tuple[str, ...]]] = {part: [] for part in STATEMENTS}
    for row in sorted(rows, key=lambda row: not row.claimed):
        is_stated = row.expected if row.kind == "measurement" else row.bears_on_claim
        if verbose or (is_stated and row.kind in ("measurement", "experiment")):
            expected = wording.against(row, is_papers) or "nothing"
            cells = (row.key, wording.label(row), expected, wording.allowance(row))
            parts.setdefault(row.part, []).append((*cells, row.on_miss or "a failure"))
    blocks: list[Block] = []
    for part, lines in ((part, lines) for part, lines in parts.items() if lines):
        columns = ("entry", "figure", "expected", "allowance", "a miss is")
        blocks += [Heading(part, STATEMENTS.get(part, "")), Table(columns, lines)]
    if more := len(rows) - sum(map(len, parts.values())):
        blocks.append(Paragraph(f"-v lists {more} more: studies, files and arithmetic."))
    return blocks
