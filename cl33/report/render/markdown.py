"""The report as Markdown: a short block to paste into a review, and the rest folded below it."""

import re
from collections.abc import Iterable

from cl33.bundle.damage import WEIGHT_SUFFIXES
from cl33.report.notation import visible
from cl33.report.render import controls, words
from cl33.report.render.findings import claim_blocks
from cl33.report.schema import Report

_VERSIONS = ("cl33", "python", "torch", "transformers", "numpy")


def render_markdown(report: Report) -> str:
    lines = review_block(report)
    for title, body in _folds(report).items():
        if body:
            lines += ["", f"<details><summary>{title}</summary>", "", *body, "", "</details>"]
    return "\n".join(lines) + "\n"


def review_block(report: Report) -> list[str]:
    """Returns the terminal's summary, and what a reader needs in order to repeat the run."""
    bundle = report.bundle
    lines = [f"## Claim audit of {escaped(bundle.name)}", ""]
    lines += [f"**{escaped(words.which_weights(report))}**", ""]
    for summary, findings in claim_blocks(report):
        verdict, caveats = words.claim_verdict(summary), "; ".join(summary.caveats)
        told = ". ".join(filter(None, (summary.statement, caveats and f"({caveats})")))
        lines += [f"**{escaped(summary.claim)}: {verdict}.** {escaped(told)}", ""]
        lines += [*table(("figure", "measured", "expected", ""), findings), ""] if findings else []
    revision = f"{bundle.repository} at {bundle.revision}" if bundle.revision else "none pinned"
    weights = [
        f"{escaped(name)} {_code(digest)}"
        for name, digest in bundle.files.items()
        if name.endswith(WEIGHT_SUFFIXES)
    ]
    versions = [
        f"{name} {value}"
        for name, value in report.environment.items()
        if name in _VERSIONS or name.startswith("device ")
    ]
    alerts = words.failures(report) + words.explanations(report, "caution")
    counts = " ".join([*words.tallies(report), words.outcome(report)]).strip()
    return [
        *lines,
        *bullets(alerts[:3] + [f"And {len(alerts) - 3} more, below."] * (len(alerts) > 3)),
        *bullets([*filter(None, (counts, words.whose_claims(report)))]),
        f"- Revision: {escaped(revision)}. Ledger: {escaped(bundle.ledger)}"
        f" {_code(bundle.ledger_sha256[:12] or 'not hashed')}.",
        f"- SHA-256 of the weights: {', '.join(weights) or 'none were read'}",
        f"- Versions: {escaped(', '.join(versions))}",
        f"- To repeat the run: {_code(report.command or 'not recorded')}",
    ]


def _folds(report: Report) -> dict[str, list[str]]:
    folds = {
        heading: table(words.COLUMNS, words.cells(report, rows))
        for heading, rows in words.sections(report).items()
    }
    if recorded := report.training_controls:
        lines = table(controls.COLUMNS, controls.table(recorded))
        folds[controls.HEADING] = [escaped(controls.method(recorded)), "", *lines]
    causes = words.explanations(report, "caution", "inconclusive", "not-replicated", "unmeasured")
    return {
        "Failures": bullets(words.failures(report)),
        **folds,
        "Notes": bullets(causes + words.remarks(report)),
        words.UNTESTABLE: bullets(words.coverage_lines(report)),
        "Hashes": [f"- {escaped(name)} {_code(sha)}" for name, sha in report.bundle.files.items()],
    }


def escaped(text: str) -> str:
    """Escapes a user's text, so that nothing in it becomes markup, a link or a mention."""
    text = re.sub(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", visible(text))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"@|:(?=//)|(?<=www)\.", "\\g<0>&#8203;", text)


def _code(text: str) -> str:
    """A code span, which can be copied as it stands. Its fence is longer than any inside it."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{visible(text)}{space}{fence}"


def bullets(items: list[str]) -> list[str]:
    return [f"- {escaped(item)}" for item in items]


def table(columns: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> list[str]:
    head, *body = (f"| {' | '.join(map(escaped, cells))} |" for cells in (columns, *rows))
    return [head, "|" + "---|" * len(columns), *body]
