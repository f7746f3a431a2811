"""The `cl33` command. Each command imports what it needs, so that the quick ones skip torch."""

import io
import sys
from typing import Annotated

import typer

from cl33 import __version__
from cl33.allocator import tune_memory
from cl33.cli import (
    auditing,
    benchmark,
    bundles,
    claims,
    comparing,
    doctor,
    freezing,
    generating,
    lens,
    measuring,
    reports,
    training,
)
from cl33.cli.common import say
from cl33.errors import AuditError, first_line

app = typer.Typer(
    help=f"cl33 {__version__}: audit the claims made about operator-only language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    auditing.audit
)
for command in (
    claims.claims,
    reports.report,
    comparing.compare,
    bundles.fetch,
    bundles.verify,
    doctor.doctor,
    bundles.manifest,
    training.train,
    freezing.freeze,
    freezing.export,
    training.controls,
    training.tasks,
    measuring.bottleneck,
    measuring.readout,
    measuring.perplexity,
    generating.generate,
    lens.lens,
    benchmark.bench,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"cl33 {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """These options come before a command's name."""


def main(arguments: list[str] | None = None) -> None:
    tune_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, redirected output is in a code page that lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="cl33")
    except AuditError as error:
        say(f"cl33: {error}", error=True)
        sys.exit(1)
    except OSError as error:  # A full disk or a missing permission can stop any command.
        place = f"{error.filename}: " if error.filename else ""
        say(f"cl33: {place}{first_line(error)}", error=True)
        sys.exit(1)
