"""Runs in the process that runs a test: makes its result, and pytest's outcome from that."""

from collections.abc import Generator
from contextlib import nullcontext
from typing import Any

import pytest

from cl33.audit.collection import item_case
from cl33.audit.facts import gather_facts
from cl33.audit.fixtures import NoGpu, expected_by
from cl33.audit.preflight import announce_what_binds
from cl33.audit.results import crash_of, result_of
from cl33.audit.state import STATE
from cl33.errors import AuditError
from cl33.report.notation import visible
from cl33.report.render import results
from cl33.report.schema import Row


def _uncaptured(item: pytest.Item) -> Any:
    """Downloads and long passes show their progress while they run."""
    capture = item.config.pluginmanager.getplugin("capturemanager")
    return capture.global_and_fixture_disabled() if capture and item_case(item) else nullcontext()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    with _uncaptured(item):
        if item_case(item):
            announce_what_binds(item.session)
        yield


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    with _uncaptured(item):
        yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Function, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    error = call.excinfo.value if call.excinfo else None
    if not item_case(item) or (error is None and call.when != "call"):
        return (yield)
    if isinstance(error, NoGpu):
        report = yield
        vars(report)["cl33_no_gpu"] = True
        return report

    state, expected, option = item.config.stash[STATE], expected_by(item), item.config.option
    crash = crash_of(expected, item.function, error)
    row = result_of(expected, error, crash, option.quick)
    if crash is None and error is not None:
        error.args = (_explanation(row),) if expected.figure is not None else error.args
    if isinstance(crash, AuditError | pytest.skip.Exception | pytest.xfail.Exception):
        call.excinfo = None  # Its message says it all, and a traceback is slow to format.
    report = yield
    set_outcome(report, row, option.strict)
    # These travel as JSON text, because an object that a worker cannot send makes its test vanish.
    facts = gather_facts(state).model_dump_json()
    vars(report).update(cl33_row=row.model_dump_json(), cl33_facts=facts)
    return report


def set_outcome(report: pytest.TestReport, row: Row, strict: bool = False) -> None:
    """Gives a result the outcome that pytest has for its verdict."""
    vars(report).pop("wasxfail", None)
    is_declared = row.verdict in ("not-replicated", "inconclusive")
    if row.verdict in ("fail", "error") or (is_declared and strict):
        report.longrepr = report.longrepr if report.failed else row.detail
        report.outcome = "failed"
        if report.when != "teardown":  # pytest says "error" of a failure outside the call.
            report.when = "setup" if row.verdict == "error" else "call"
    elif is_declared:
        report.outcome, report.wasxfail = "skipped", row.detail
    elif row.verdict == "pass":
        report.outcome = "passed"
    else:
        reason = row.detail or f"nothing to assert; measured {results.measured(row)}"
        report.outcome, (path, line, _) = "skipped", report.location
        report.longrepr = (path, (line or 0) + 1, reason)


def _explanation(row: Row) -> str:
    interval = f" (95 %: {results.interval(row)})" * bool(row.interval)
    lines = (
        row.detail,
        f"measured:  {results.measured(row)}{interval}",
        f"expected:  {row.expected}",
        f"allowance: {results.allowance(row)}",
        f"from:      {results.origin(row)}",
    )
    return "\n  ".join(map(visible, lines))
