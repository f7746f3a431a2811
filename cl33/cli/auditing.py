"""`cl33 audit`, which runs pytest on our claims from any folder."""

import typer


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
