"""From a report to a table, Markdown or a page. Nothing here imports torch."""

from contextlib import suppress
from pathlib import Path

from cl33.bundle.files import write_text
from cl33.errors import AuditError
from cl33.report.files import write_report
from cl33.report.schema import Passage, Report


def write_outputs(
    report: Report, json: Path | None, markdown: Path | None, html: Path | None
) -> None:
    """Writes each output that has a path."""
    if html and report.passage and report.passage.is_gpt2 and not report.passage.spellings:
        _spell(report.passage)
    if json:
        write_report(report, json)
    if markdown:
        from cl33.report.render.markdown import render_markdown

        write_text(markdown, render_markdown(report))
    if html:
        from cl33.report.render.page import render_page

        write_text(html, render_page(report))


def _spell(passage: Passage) -> None:
    """Looks up each token's text. Without the tokenizer the page shows ids, and says so."""
    from cl33.text.tokenizer import spell

    with suppress(AuditError):
        tokens = sorted({*passage.ids, *passage.predictions})
        passage.spellings = {token: spell(token) for token in tokens}
