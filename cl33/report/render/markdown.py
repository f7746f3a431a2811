"""The report as Markdown: a short block to paste into a review, and the rest folded below it."""

import re
from collections.abc import Iterable
from itertools import chain

from cl33.bundle.damage import WEIGHT_SUFFIXES
from cl33.report.notation import visible
from cl33.report.render import controls, words
from cl33.report.render.findings import NO, UNCOUNTED, UNKNOWN, YES, Finding, findings
from cl33.report.schema import ClaimSummary, Report
from cl33.report.summary import summarise

BLOCK_LINES = 25
_VERSIONS = ("cl33", "python", "torch", "transformers", "numpy")
_ANSWERS = {NO: "No", UNKNOWN: "Open", YES: "Yes", UNCOUNTED: "Not counted"}


def render_markdown(report: Report) -> str:
    lines = review_block(report)
    for title, body in _folds(report).items():
        if body:
            lines += ["", f"<details><summary>{title}</summary>", "", *body, "", "</details>"]
    return "\n".join(lines) + "\n"


def review_block(report: Report) -> list[str]:
    """Stands on its own in a review, and has at most BLOCK_LINES lines."""
    bundle = report.bundle
    head = [
        f"## Claim audit of {escaped(bundle.name)}",
        f"*{words.TITLE}*, by {words.AUTHOR}, DOI {words.DOI}."
        f" {escaped(words.which_weights(report))}",
        "",
        f"**{escaped(words.verdict_sentence(report))}**",
        "",
    ]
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
    counts = words.tallies(report) + words.untestable(report)
    alerts = words.failures(report) + words.explanations(report, "caution")
    more = f" And {len(alerts) - 2} more, below." if len(alerts) > 2 else ""
    facts = [
        *([f"- **Read first:** {escaped('. '.join(alerts[:2]))}.{more}"] if alerts else []),
        *([f"- {escaped(' '.join(counts))}"] if counts else []),
        f"- Revision: {escaped(revision)}. Ledger: {escaped(bundle.ledger)}"
        f" {_code(bundle.ledger_sha256[:12] or 'not hashed')}.",
        f"- SHA-256 of the weights: {', '.join(weights) or 'none were read'}",
        f"- Versions: {escaped(', '.join(versions))}",
        f"- To repeat the run: {_code(report.command or 'not recorded')}",
    ]
    return head + _claims(report, BLOCK_LINES - len(head) - len(facts) - 1) + facts


def _claims(report: Report, room: int) -> list[str]:
    """The most detailed list of the claims that fits in `room` lines."""
    summaries = summarise(report)
    judged = [one for one in summaries if one.verdict not in words.UNJUDGED]
    spread = [_claim(report, one, [[found] for found in findings(report, one)]) for one in judged]
    merged = [_claim(report, one, _by_answer(findings(report, one))) for one in judged]
    claims = spread if sum(map(len, spread)) < room else merged
    while sum(map(len, claims)) >= room:
        claims.pop()
    rest = [f"{one.claim}: {one.verdict}." for one in summaries if one not in judged[: len(claims)]]
    return [*chain(*claims), *bullets([" ".join(rest)] if rest else [])]


def _by_answer(found: list[Finding]) -> list[list[Finding]]:
    groups = ([one for one in found if one.answer == answer] for answer in _ANSWERS)
    return list(filter(None, groups))


def _claim(report: Report, summary: ClaimSummary, groups: list[list[Finding]]) -> list[str]:
    """The verdict, and one line for each group of findings that share an answer."""
    caveats = f" ({'; '.join(summary.caveats)})" if summary.caveats else ""
    statement = f" {summary.statement}." if summary.statement else ""
    lines = [
        f"- **{escaped(summary.claim)}: {summary.verdict}**{escaped(f'{caveats}.{statement}')}"
    ]
    for group in groups:
        told = " · ".join(f"{one.label}: {one.evidence}" for one in group)
        lines.append(f"  - *{_ANSWERS[group[0].answer]}:* {escaped(told)}")
    scale = words.for_scale(report, summary)
    return lines + ([f"  - {escaped(scale)}"] if scale else [])


def _folds(report: Report) -> dict[str, list[str]]:
    folds = {
        heading: table(words.COLUMNS, map(words.cells, rows))
        for heading, rows in words.sections(report, words.CLAIMS_FIRST).items()
    }
    if recorded := report.training_controls:
        lines = table(controls.COLUMNS, controls.table(recorded))
        folds[controls.HEADING] = [escaped(controls.method(recorded)), "", *lines]
    causes = words.explanations(report, "caution", "inconclusive", "not-replicated", "unmeasured")
    return {
        "Failures": bullets(words.failures(report)),
        **folds,
        "Notes": bullets(causes + words.remarks(report)),
        "Not testable from the release": bullets(words.coverage_lines(report)),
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
