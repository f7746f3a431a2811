"""The table for a pull request or a review."""

import re
from collections.abc import Iterable

from cl33.report.notation import visible
from cl33.report.render import controls, words
from cl33.report.schema import Report


def _text(text: str) -> str:
    """Nothing in it can become markup, a link or a mention."""
    escaped = re.sub(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", visible(text))
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"@|:(?=//)|(?<=www)\.", "\\g<0>&#8203;", escaped)


def _table(columns: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> list[str]:
    head, *body = (f"| {' | '.join(map(_text, cells))} |" for cells in (columns, *rows))
    return [head, "|" + "---|" * len(columns), *body]


def render_markdown(report: Report) -> str:
    lines = [
        f"## Claim audit of {_text(report.bundle.name)}",
        "",
        f"**{_text(words.verdict_sentence(report))}** {_text(words.which_weights(report))}",
        "",
        *(f"- {_text(line)}" for line in words.tallies(report)),
    ]
    for heading, rows in words.sections(report, words.CLAIMS_FIRST).items():
        lines += ["", f"### {heading}", "", *_table(words.COLUMNS, map(words.cells, rows))]
    if recorded := report.training_controls:
        lines += ["", f"### {controls.HEADING}", "", _text(controls.method(recorded)), ""]
        lines += _table(controls.COLUMNS, controls.table(recorded))
    lists = {
        "Notes": words.explanations(report) + words.remarks(report),
        "Coverage: not tested": words.coverage_lines(report),
        "To repeat the run": [report.command],
    }
    for heading, items in lists.items():
        if any(items):
            lines += ["", f"### {heading}", "", *(f"- {_text(item)}" for item in items)]
    return "\n".join(lines) + "\n"
