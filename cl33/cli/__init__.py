"""The `cl33` command. Each command imports what it needs, so that the quick ones skip torch."""

import sys

import typer

from cl33 import __version__
from cl33.allocator import ask_for_huge_pages
from cl33.cli import benchmark, bundles, freezing, measuring, reports, training
from cl33.cli.common import say
from cl33.errors import AuditError

app = typer.Typer(
    help=f"cl33 {__version__}: audit the claims made about operator-only language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(
    reports.audit
)
for command in (
    reports.report,
    bundles.fetch,
    bundles.verify,
    training.train,
    freezing.freeze,
    training.controls,
    measuring.bottleneck,
    measuring.readout,
    measuring.perplexity,
    benchmark.bench,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    ask_for_huge_pages()
    try:
        app(arguments, prog_name="cl33")
    except AuditError as error:
        say(f"cl33: {error}", error=True)
        sys.exit(1)
