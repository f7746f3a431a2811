"""Runs the claims of an open bundle inside this process, and hands back what they measured."""

import io
from collections.abc import Collection, Generator, Sequence
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from cl33 import paths
from cl33.audit import collection, fixtures, options, plugin
from cl33.audit.cases import Case
from cl33.audit.facts import gather_facts
from cl33.audit.results import crash_of, result_of
from cl33.audit.state import STATE, State
from cl33.errors import AuditError, Unsupported, first_line
from cl33.report.schema import BundleFacts, Report, Row
from cl33.runtime.bundle import Bundle

Outcome = tuple[Case, Row | BaseException]
# The last of these would collect garbage for most of a second.
_UNUSED_PLUGINS = ("cacheprovider", "faulthandler", "unraisableexception")


class _Embedded:
    """Takes the place of the plugin: it has the same collection and fixtures, and no report."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.outcomes: list[Outcome] = []
        self.problem = ""

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        options.add_options(parser)

    def pytest_configure(self, config: pytest.Config) -> None:
        for marker in (*plugin.MARKERS, "xdist_group(name): the cases that share a pass"):
            config.addinivalue_line("markers", marker)
        config.stash[STATE] = self.state
        for module in (collection, fixtures):
            config.pluginmanager.register(module)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.problem = f"{report.nodeid}: {report.longreprtext.strip().splitlines()[-1]}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = filter(collection.item_case, items)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Function, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo.value if call.excinfo else None
        call.excinfo = None  # The caller gets the exception itself.
        if error or call.when == "call":
            expected = fixtures.expected_by(item)
            crash = crash_of(expected, item.function, error)
            self.outcomes.append((expected.case, crash or result_of(expected, error)))
        report = yield
        if error and call.when == "setup":
            report.outcome = "failed"  # A test whose fixture failed must not be called.
        return report


def require_claims(folders: Sequence[Path]) -> None:
    """Call it before any download or measuring, so that a mistyped path costs no wait."""
    if absent := [path for path in folders if not path.exists()]:
        raise AuditError(f"{absent[0]}: no such file or folder of claims")


def run_entries(
    bundle: Bundle, keys: Collection[str], device: str, folders: Sequence[Path] = ()
) -> list[Outcome]:
    """`folders` hold a user's own claims. An entry that no test claims has no outcome."""
    embedded = _Embedded(State(bundle, [device], only=keys))
    words = ["-c", str(paths.PYTEST_INI), "--import-mode=importlib", "--assert=plain"]
    words += ["--capture=no", "--continue-on-collection-errors", "--rootdir", str(paths.CLAIMS)]
    # A user's conftest.py may name the plugin, which would open a bundle of its own.
    words += [f"-pno:{name}" for name in (plugin.__name__, *_UNUSED_PLUGINS)]
    words += [] if folders else ["--disable-plugin-autoload", "--noconftest"]
    with redirect_stdout(io.StringIO()):
        code = pytest.main([*words, str(paths.CLAIMS), *map(str, folders)], [embedded])
    if code == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if embedded.problem or code in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
        raise AuditError(embedded.problem or "pytest could not run the claims")
    return embedded.outcomes


def measure_figures(bundle: Bundle, device: str, folders: Sequence[Path] = ()) -> Report:
    """Runs the tests that give figures, for a comparison. The swap test is an audit's business."""
    state, rows = State(bundle, [device]), []
    cases = [case for case in state.cases if case.on_device and case.claim.excusable]
    try:
        for checkpoint in dict.fromkeys(case.entry.checkpoint for case in cases):
            bundle.unload_all_but(checkpoint, device)
            bundle.subject(checkpoint, device=device).require_causal()
            keys = {case.key for case in cases if case.entry.checkpoint == checkpoint}
            for _, outcome in run_entries(bundle, keys, device, folders):
                if isinstance(outcome, Row):
                    rows.append(outcome)
                elif not isinstance(outcome, Unsupported):
                    raise AuditError(first_line(outcome)) from outcome
    finally:
        bundle.unload_all_but()
    facts = gather_facts(state)
    files = BundleFacts(name=bundle.name, files=facts.files)
    return Report(bundle=files, rows=rows, slices=facts.slices, training=facts.training)
