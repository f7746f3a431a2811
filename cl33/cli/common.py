"""The options and the printing that several commands share."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from cl33.bundle.folders import beside
from cl33.bundle.settings import Settings
from cl33.errors import AuditError
from cl33.report.notation import visible

Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run model code that does not match our pins.")
]
Adapter = Annotated[Path | None, typer.Option(help="Bind the model with this adapter file.")]
BatchRows = Annotated[int | None, typer.Option(min=1, help="Rows in a batch. Default: by device.")]
Resume = Annotated[
    Path | None, typer.Option(help="Keep finished rows in this folder, and reuse them.")
]


def settings(
    trust_code: bool,
    adapter: Path | None,
    batch_rows: int | None = None,
    resume: Path | None = None,
) -> Settings:
    if adapter and not adapter.is_file():
        raise AuditError(f"{adapter}: no such file (--adapter)")
    return Settings(
        trust_code, adapter and adapter.absolute(), batch_rows=batch_rows, resume=resume
    )


def probe_beside(ckpt: Path) -> Path:
    found = beside(ckpt, "*probe*.pt")
    if len(found) != 1:
        raise AuditError(
            f"{ckpt}: {len(found) or 'no'} probes lie beside it; name one with --probe"
        )
    return found[0]


def say(line: str, error: bool = False) -> None:
    typer.echo(visible(line), err=error)


def show(results: dict[str, Any], as_json: bool, lines: list[str]) -> None:
    """Prints the results as JSON or as lines. A figure that is not finite is an error."""
    for name, value in results.items():
        for number in value.values() if isinstance(value, dict) else [value]:
            if isinstance(number, float) and not math.isfinite(number):
                raise AuditError(f"{results['model']}: {name} is {number}, which is not finite")
    if as_json:
        typer.echo(json.dumps(results, indent=1))
    else:
        for line in lines:
            say(line)
