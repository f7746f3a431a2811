"""`cl33 audit`, and the two commands that show claims and results with no weights and no torch."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cl33.bundle.outputs import check_outputs
from cl33.cli.common import AsJson, HtmlFile, MarkdownFile
from cl33.errors import AuditError
from cl33.report.contents import listing, terminal_lines, write_outputs
from cl33.report.document import Paragraph, to_terminal
from cl33.report.files import read_report
from cl33.report.schema import Report


def audit(context: typer.Context) -> None:
    """Run the claims, as `pytest claims/` does, with no checkout.

    \b
    --bundle reference|published|DIR   --ledger published|FILE   --device cpu|cuda|cuda:N
    --trust-code   --adapter FILE   --wikitext FILE   --witness   --slow-controls   --strict
    --baseline FILE   --resume DIR   --batch-rows N   --bits-per-byte   --peer NAME[@REVISION]
    --claims-json FILE   --claims-md FILE   --claims-html FILE   --exhaustive   --quick
    --studies

    It also takes pytest's own options, such as -m core, -k, --lf and -n 2, node ids, and folders
    of your own claims. -h describes every option.
    """
    import pytest

    from cl33.audit.run import pytest_arguments

    raise typer.Exit(int(pytest.main(pytest_arguments(context.args))))


def claims(
    bundle: Annotated[str, typer.Option(help="reference, published or a folder.")] = "reference",
    ledger: Annotated[str | None, typer.Option(help="published, or a ledger file.")] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also list studies, files and arithmetic.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print the claims and their expected ranges, without measuring anything."""
    from cl33.audit.cases import make_cases
    from cl33.runtime.bundle import Bundle

    opened = Bundle.open(bundle, ledger)
    rows = [case.row("unmeasured") for case in make_cases(opened, ["cpu"])]
    if as_json:
        names = {"bundle": opened.name, "ledger": opened.ledger.name}
        kept = {"key", "part", "statement", "claim", "kind", "checkpoint", "slice", "of"}
        kept |= {"expected", "claimed", "low", "high", "basis", "source", "on_miss"}
        entries = [row.model_dump(include=kept) for row in rows]
        typer.echo(json.dumps(names | {"entries": entries}, indent=1))
        return
    top = Paragraph(
        f"Bundle {opened.name}, ledger {opened.ledger.name}. Nothing has been measured."
    )
    typer.echo("\n".join(to_terminal([top, *listing(rows, opened.has_published_ledger, verbose)])))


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

    check_outputs([json_copy, markdown, html])
    found = read_report(receipt)
    found.summary = summarise(found)
    write_outputs(found, json_copy, markdown, html)
    typer.echo("\n".join(terminal_lines(found, verbose)))
