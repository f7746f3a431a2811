"""Runs in the process that runs a test: turns how each test ended into a result."""

from collections.abc import Generator
from contextlib import nullcontext
from typing import Any

import pytest

from cl33.audit.cases import Case
from cl33.audit.collection import item_case
from cl33.audit.facts import gather_facts
from cl33.audit.fixtures import EXPECTED, NO_GPU
from cl33.audit.preflight import announce_what_binds
from cl33.audit.second_opinion import reconsider
from cl33.audit.state import STATE
from cl33.audit.verdicts import NotAPass, unjudged
from cl33.bundle.release import differences_from_pins, has_release_names
from cl33.catalogue import MEASURING
from cl33.errors import AuditError, first_line
from cl33.report.notation import visible
from cl33.report.schema import Row

_LETTERS = {"error": "E", "reported": "r", "inconclusive": "i", "not-replicated": "n"}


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
        try:
            yield
        except NotAPass:
            if (expected := item.stash.get(EXPECTED, None)) and expected.row:
                expected.row = reconsider(item.config.stash[STATE], expected.case, expected.row)
            raise


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    case = item_case(item)
    error = call.excinfo.value if call.excinfo else None
    if case and isinstance(error, AuditError | NotAPass):
        call.excinfo = None  # Its message says it all, and a traceback is slow to format.
    report = yield
    if case is None or (error is None and call.when != "call"):
        return report
    if isinstance(error, pytest.skip.Exception) and error.msg == NO_GPU:
        report.cl33_no_gpu = True  # type: ignore[attr-defined]
        return report

    row = _row(item, case, error)
    vars(report).pop("wasxfail", None)
    crashed = report.failed
    if row.verdict in ("fail", "error"):
        report.outcome = "failed"
        report.longrepr = report.longrepr if crashed else visible(row.detail)
    elif row.verdict not in ("pass", "reported"):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), 0, visible(f"{row.verdict}: {row.detail}"))
    # These travel as JSON text, because an object that a worker cannot send makes its test vanish.
    vars(report).update(
        cl33_row=row.model_dump_json(),
        cl33_facts=gather_facts(item.config.stash[STATE]).model_dump_json(),
        cl33_verdict="crash" if crashed else row.verdict,
        cl33_meaning=_meaning_of_a_pass(item.config, case),
    )
    measured = "" if row.measured is None else repr(row.measured)
    shown = {"verdict": row.verdict, "measured": measured, "expected": visible(row.expected)}
    item.user_properties += shown.items()
    return report


def _row(item: pytest.Item, case: Case, error: BaseException | None) -> Row:
    checked = item.stash[EXPECTED].row if EXPECTED in item.stash else None
    if checked and (error is None or isinstance(error, NotAPass)):
        return checked
    if isinstance(error, AuditError):
        return unjudged(case, error)
    if error is None:
        return case.row("error", detail="the test never called expected.check")
    return case.row("error", detail=f"{type(error).__name__}: {first_line(error)}")


def _meaning_of_a_pass(config: pytest.Config, case: Case) -> str:
    """A test's id holds a figure, so its line in `-v` must say when that is no reproduction."""
    if case.kind == "arithmetic":
        return "arithmetic on printed figures; no model ran"
    if case.kind == "witness":
        return "by the author's script"
    if case.kind not in MEASURING:
        return ""
    if case.entry.basis == "frozen":
        return "this bundle's own figure, unchanged"
    tree = config.stash[STATE].bundle.tree
    is_published = has_release_names(tree) and not differences_from_pins(tree)
    return "" if is_published else "not on the paper's weights"


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    """Makes pytest's own tally use our verdicts. Our report gives a shared cause only once."""
    verdict = getattr(report, "cl33_verdict", "pass")
    if getattr(report, "cl33_no_gpu", False):
        return "skipped", "", "SKIPPED (no GPU)"
    if verdict == "pass" and report.passed and (meaning := getattr(report, "cl33_meaning", "")):
        return "passed", ".", f"PASSED ({meaning})"
    if verdict in ("pass", "crash"):
        return None
    if verdict in ("fail", "regression"):
        return "failed", "F", "FAILED" if verdict == "fail" else "REGRESSED"
    return "errored" if verdict == "error" else verdict, _LETTERS.get(verdict, "u"), verdict.upper()
