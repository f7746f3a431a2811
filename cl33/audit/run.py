"""Starts an audit: for `cl33 audit`, and for the commands that read a receipt."""

import hashlib
import io
import os
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from platformdirs import user_cache_path

from cl33 import paths
from cl33.audit.state import STATE, State
from cl33.bundle.inputs import reading
from cl33.errors import AuditError
from cl33.report.schema import Report
from cl33.runtime.bundle import Bundle

# These options of pytest take a test's path without selecting that test.
EXCLUDING_OPTIONS = ("--deselect", "--ignore", "--ignore-glob")
# The last of these would collect garbage for most of a second.
_UNUSED_PLUGINS = ("cacheprovider", "faulthandler", "unraisableexception")


def pytest_arguments(typed: list[str]) -> list[str]:
    """Adds what makes pytest run our claims, whatever the current folder's own settings are."""
    selected, rest = [], []
    for previous, word in zip(["", *typed], typed, strict=False):
        if previous not in EXCLUDING_OPTIONS and (test := _selected_test(word)):
            selected.append(test)
        else:
            rest.append(word)
    return [
        *(selected or [str(paths.CLAIMS)]),
        f"--config-file={paths.PYTEST_INI}",
        f"--rootdir={Path.cwd()}",
        *("-p", "cl33.audit.plugin", "--import-mode=importlib"),
        *_cache_option(typed),
        *rest,
    ]


def _selected_test(word: str) -> str | None:
    """Finds one of our files, or any node id such as claims/test_grid.py::test_x."""
    name, separator, test = word.partition("::")
    typed, ours = Path(name), paths.CLAIMS.parent / name
    if separator and name.endswith(".py") and typed.exists():
        return word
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


def require_claims(folders: Sequence[Path]) -> None:
    """Call it before any download or measuring, so that a mistyped path costs no wait."""
    if absent := [path for path in folders if not path.exists()]:
        raise AuditError(f"{absent[0]}: no such file or folder of claims")
    for path in folders:
        reading(*path.rglob("*.py"), path)


def audit_entries(
    bundle: Bundle, keys: Collection[str], device: str, folders: Sequence[Path] = ()
) -> Report:
    """Audits these entries of an open bundle in silence, whatever the environment says.

    `folders` hold a user's own claims. The receipt lacks only the entries that no test claims.
    """
    if device != "cpu":
        from cl33.measure.devices import available_device

        available_device(device)
    state = State(bundle, [device], only=keys)

    class Given:
        @pytest.hookimpl(tryfirst=True)
        def pytest_cmdline_main(self, config: pytest.Config) -> None:
            config.stash[STATE] = state

    words = [*(f"-pno:{name}" for name in _UNUSED_PLUGINS), "--capture=no", "--tb=no"]
    words += [] if folders else ["--disable-plugin-autoload", "--noconftest"]
    arguments = pytest_arguments(words) + [str(path.absolute()) for path in folders]
    with pytest.MonkeyPatch.context() as environment, redirect_stdout(io.StringIO()):
        for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
            environment.delenv(name, raising=False)
        try:
            code = pytest.main(arguments, [Given()])
        finally:
            bundle.unload_all_but()  # Windows cannot replace a file that is still memory-mapped.
    if (receipt := state.receipt) is None:
        raise AuditError("pytest could not run the claims")
    if broken := [one for one in receipt.problems if one.startswith("collection failed")]:
        raise AuditError(broken[0])
    if code == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    claimed = {case.key for case in state.cases if case.claim.name in state.declared}
    if missing := claimed - {row.key for row in receipt.rows}:
        raise AuditError(f"{bundle.ledger_path}: rows.{min(missing)}: its test did not run")
    return receipt


def measure_figures(bundle: Bundle, device: str, folders: Sequence[Path] = ()) -> Report:
    """Runs the tests that give figures, for a comparison. The swap test is an audit's business."""
    cases = [one for one in State(bundle, [device]).cases if one.on_device and one.claim.excusable]
    for checkpoint in dict.fromkeys(case.entry.checkpoint for case in cases):
        bundle.unload_all_but(checkpoint, device)
        bundle.subject(checkpoint, device=device).require_causal()
    receipt = audit_entries(bundle, {case.key for case in cases}, device, folders)
    for row in receipt.rows:
        if row.raised and not row.is_unsupported:
            raise AuditError(row.detail)
    return receipt
