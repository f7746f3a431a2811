"""`cl33 audit` and `cl33 report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cl33 import paths
from cl33.errors import AuditError
from cl33.report import render
from cl33.report.render.terminal import report_lines
from cl33.report.schema import Report, read_report


def audit_arguments() -> list[str]:
    """What makes pytest run our claims from anywhere, whatever that folder's own settings are."""
    return [
        str(paths.CLAIMS),
        f"--config-file={paths.PYTEST_INI}",
        f"--rootdir={paths.CLAIMS.parent}",
        *("-p", "cl33.audit.plugin", "-p", "no:cacheprovider", "--import-mode=importlib"),
    ]


def audit(context: typer.Context) -> None:
    """Run the claims, as `pytest claims/` does, with no checkout.

    \b
    --bundle reference|published|DIR   --ledger published|FILE   --device cpu|cuda|cuda:N
    --trust-code   --adapter FILE   --wikitext FILE   --witness   --slow-controls
    --baseline FILE   --resume DIR   --batch-rows N   --bits-per-byte   --peer NAME[@REVISION]
    --claims-json FILE   --claims-md FILE   --claims-html FILE
    pytest's own options too, such as -m core, -k, -n 2 and --junitxml; and folders of more claims.
    """
    import pytest

    raise typer.Exit(int(pytest.main([*audit_arguments(), *context.args])))


def report(
    receipt: Annotated[Path | None, typer.Argument(help="A --claims-json file.")] = None,
    markdown: Annotated[Path | None, typer.Option("--claims-md", "--md")] = None,
    html: Annotated[Path | None, typer.Option("--claims-html", "--html")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema.")] = False,
) -> None:
    """Render a receipt again: as the table, as Markdown, or as a page."""
    if schema:
        typer.echo(json.dumps(Report.model_json_schema(), indent=1))
        return
    if receipt is None:
        raise AuditError("report: name a JSON file that --claims-json wrote")
    if receipt.resolve() in [path.resolve() for path in (markdown, html) if path]:
        raise AuditError(f"{receipt}: would be overwritten by its own rendering")
    found = read_report(receipt)
    render.write_outputs(found, None, markdown, html)
    typer.echo("\n".join(report_lines(found)))
