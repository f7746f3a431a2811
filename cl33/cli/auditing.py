"""`cl33 audit`, which runs pytest on our claims from any folder."""

import hashlib
import os
from pathlib import Path

import typer
from platformdirs import user_cache_path

from cl33 import paths

# These options of pytest take a test's path without selecting that test.
EXCLUDING_OPTIONS = ("--deselect", "--ignore", "--ignore-glob")


def pytest_arguments(typed: list[str]) -> list[str]:
    """Adds what makes pytest run our claims, whatever the current folder's own settings are."""
    selected, rest = [], []
    for previous, word in zip(["", *typed], typed, strict=False):
        if previous not in EXCLUDING_OPTIONS and (ours := _one_of_our_tests(word)):
            selected.append(ours)
        else:
            rest.append(word)
    return [
        *(selected or [str(paths.CLAIMS)]),
        f"--config-file={paths.PYTEST_INI}",
        f"--rootdir={paths.CLAIMS.parent}",
        *("-p", "cl33.audit.plugin", "--import-mode=importlib"),
        *_cache_option(typed),
        *rest,
    ]


def _one_of_our_tests(word: str) -> str | None:
    """Finds a file or a node id such as claims/test_grid.py::test_x, which pytest prints."""
    name, separator, test = word.partition("::")
    typed, ours = Path(name), paths.CLAIMS.parent / name
    if not name or not os.path.exists(ours):  # noqa: PTH110 - a long -k makes Path.exists raise
        return None
    is_users_own = typed.exists() and not typed.samefile(ours)
    if is_users_own or not ours.resolve().is_relative_to(paths.CLAIMS.resolve()):
        return None
    is_path = name.endswith(".py") or "/" in name  # A bare "claims" may be a word of -k.
    return f"{ours}{separator}{test}" if is_path else None


def _cache_option(typed: list[str]) -> list[str]:
    """Keeps what `--lf` remembers for each working folder, outside the installed package."""
    if any("no:cacheprovider" in word for word in (*typed, os.environ.get("PYTEST_ADDOPTS", ""))):
        return []
    folder = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:16]
    return ["-o", f"cache_dir={user_cache_path('cl33') / 'pytest' / folder}"]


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

    raise typer.Exit(int(pytest.main(pytest_arguments(context.args))))
