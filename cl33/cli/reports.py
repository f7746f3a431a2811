"""`cl33 report` renders a stored JSON report again. It needs no weights and no torch."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cl33.bundle.outputs import check_outputs
from cl33.cli.common import HtmlFile, MarkdownFile
from cl33.errors import AuditError
from cl33.report import render
from cl33.report.files import read_report
from cl33.report.render.terminal import report_lines
from cl33.report.schema import Report


def report(
    receipt: Annotated[Path | None, typer.Argument(help="A file that --claims-json wrote.")] = None,
    markdown: MarkdownFile = None,
    html: HtmlFile = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema.")] = False,
    json_copy: Annotated[
        Path | None, typer.Option("--claims-json", help="Write a copy that has the summary.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print every result.")] = False,
) -> None:
    """Print a stored report's summary, or write it as Markdown or a page."""
    if schema:
        typer.echo(json.dumps(Report.model_json_schema(), indent=1))
        return
    if receipt is None:
        raise AuditError("report: name a JSON file that --claims-json wrote")
    from cl33.audit.verdicts import summarise

    check_outputs([json_copy, markdown, html], [receipt])
    found = read_report(receipt)
    found.summary = summarise(found)
    render.write_outputs(found, json_copy, markdown, html)
    typer.echo("\n".join(report_lines(found, verbose)))
