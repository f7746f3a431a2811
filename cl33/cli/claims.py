"""`cl33 claims` lists what an audit would test. It reads the ledger alone: no weights, no torch."""

import json
from typing import Annotated

import typer

from cl33.cli.common import AsJson, say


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
    from cl33.bundle.ledger import published_ledger
    from cl33.report.render.claim_table import claim_entries, claim_lines
    from cl33.runtime.bundle import Bundle

    opened = Bundle.open(bundle, ledger)
    rows = [case.row("unmeasured") for case in make_cases(opened, ["cpu"])]
    if as_json:
        names = {"bundle": opened.name, "ledger": opened.ledger.name}
        typer.echo(json.dumps(names | {"entries": claim_entries(rows)}, indent=1))
        return
    say(f"Bundle {opened.name}, ledger {opened.ledger.name}. Nothing has been measured.")
    for line in claim_lines(rows, opened.ledger == published_ledger(), verbose):
        say(line)
