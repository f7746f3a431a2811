"""The `cl33` command. Each command imports what it needs, so that the quick ones skip torch."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from cl33 import __version__
from cl33.bundle.inputs import guarded_run
from cl33.cli import (
    auditing,
    benchmark,
    bundles,
    comparing,
    doctor,
    freezing,
    generating,
    lens,
    measuring,
    training,
)
from cl33.cli.common import say
from cl33.errors import AuditError, first_line
from cl33.process import tune_process

GROUPS: dict[str, list[Any]] = {
    "To audit a model": [
        *(auditing.audit, auditing.claims, auditing.report),
        *(bundles.fetch, bundles.verify, doctor.doctor),
    ],
    "To make and publish a model": [
        *(training.train, freezing.freeze, bundles.manifest, freezing.export)
    ],
    "To look at a model, with no ledger": [
        *(measuring.bottleneck, measuring.readout, measuring.perplexity),
        *(generating.generate, lens.lens),
    ],
    "For research": [comparing.compare, training.controls, training.tasks, benchmark.bench],
}


class _Grouped(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for heading, commands in GROUPS.items():
            with formatter.section(heading):
                rows = ((one.__name__, one.__doc__.partition("\n")[0]) for one in commands)
                formatter.write_dl([(f"{name:<10}", text) for name, text in rows])


app = typer.Typer(
    cls=_Grouped,
    help=f"cl33 {__version__}: audit the claims made about operator-only language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (one for commands in GROUPS.values() for one in commands):
    is_pytests = command is auditing.audit
    options = dict.fromkeys(["allow_extra_args", "ignore_unknown_options"], is_pytests)
    app.command(context_settings=options)(command)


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
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, redirected output is in a code page that lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with guarded_run():
            app(arguments, prog_name="cl33")
    except AuditError as error:
        say(f"cl33: {error}", error=True)
        sys.exit(1)
    except OSError as error:  # A full disk or a missing permission can stop any command.
        place = f"{error.filename}: " if error.filename else ""
        say(f"cl33: {place}{first_line(error)}", error=True)
        sys.exit(1)
