"""Holds a test's figure against the ledger and the baseline, in the process that runs the test.

Whatever that finds is raised inside the test, so pytest gives the outcome. The result that goes to
the receipt is read off pytest's reports.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import pytest

from cl33.audit.collection import item_case
from cl33.audit.fixtures import expected_by
from cl33.audit.preflight import announce_what_binds
from cl33.audit.results import result_of
from cl33.audit.state import STATE
from cl33.audit.workers import missing_gpu
from cl33.errors import AuditError, visible
from cl33.report import wording
from cl33.report.gate import with_regression
from cl33.report.schema import Row


@dataclass
class Progress:
    """One test, from its setup to its teardown."""

    row: Row | None = None
    errors: list[BaseException] = field(default_factory=list)  # All that pytest has reported.
    failed: bool = False
    xfailed: bool = False


_PROGRESS = pytest.StashKey[Progress]()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Function) -> Generator[None]:
    if not (case := item_case(item)):
        return (yield)
    if reason := missing_gpu(item.config, case.device):
        item.add_marker(pytest.mark.skip(reason=reason))
        return (yield)
    item.stash[_PROGRESS] = Progress()
    with _judged(item, is_the_call=False):
        announce_what_binds(item.session)
        yield


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Function) -> Generator[None]:
    with _judged(item, is_the_call=True) if _PROGRESS in item.stash else nullcontext():
        yield


@contextmanager
def _judged(item: pytest.Function, is_the_call: bool) -> Iterator[None]:
    __tracebackhide__ = True
    capture = item.config.pluginmanager.getplugin("capturemanager")
    try:  # Downloads and long passes show their progress while they run.
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            yield
    except (KeyboardInterrupt, pytest.exit.Exception):
        raise
    except BaseException as error:
        _conclude(item, error)
        raise
    if is_the_call:
        _conclude(item, None)


def _conclude(item: pytest.Function, error: BaseException | None) -> None:
    """Raises what the result calls for. It returns if `error`, or the pass, may stand."""
    __tracebackhide__ = True
    progress = item.stash[_PROGRESS]
    progress.row = row = _result(item, error or next(iter(progress.errors), None))
    if row.verdict in ("reported", "unmeasured"):
        pytest.skip(row.detail or f"nothing to assert; measured {wording.measured(row)}")
    if row.verdict in ("not-replicated", "inconclusive") and not item.config.option.strict:
        pytest.xfail(row.detail)
    if isinstance(error, AssertionError) and not row.raised:
        error.args = error.args if row.measured is None else (_explanation(row),)
    elif row.verdict != "pass" and (not error or isinstance(error, _SAY_IT_ALL)):
        raise pytest.fail.Exception(row.detail, pytrace=False) from None


# These need no traceback. A skip among them would let a claim go untested in silence.
_SAY_IT_ALL = (AuditError, pytest.skip.Exception, pytest.xfail.Exception)


def _result(item: pytest.Function, error: BaseException | None) -> Row:
    state = item.config.stash[STATE]
    row = result_of(expected_by(item), item.function, error, item.config.option.quick)
    return with_regression(row, state.slices(), state.gated_by) if state.gated_by else row


def _explanation(row: Row) -> str:
    interval = f" (95 %: {wording.interval(row)})" * bool(row.interval)
    lines = (
        row.detail,
        f"measured:  {wording.measured(row)}{interval}",
        f"expected:  {row.expected}",
        f"allowance: {wording.allowance(row)}",
        f"from:      {wording.origin(row)}",
    )
    return "\n  ".join(map(visible, lines))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Function, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (progress := item.stash.get(_PROGRESS, None)) is None:
        vars(report)["cl33_no_gpu"] = bool(item_case(item))
        return report
    row = progress.row
    if call.excinfo and row and report.when != "teardown":
        _withdraw_xfail(report, row)
        if row.verdict == "error":  # pytest says "error" of a failure outside the call.
            report.when = "setup"
            vars(report)["cl33_is_told"] = call.excinfo.errisinstance(pytest.fail.Exception)
    elif call.excinfo:
        progress.errors.append(call.excinfo.value)
    progress.failed |= report.failed
    progress.xfailed |= report.skipped and hasattr(report, "wasxfail")
    if report.when == "teardown":
        _hand_over(item, progress, report)
    return report


def _withdraw_xfail(report: pytest.TestReport, row: Row) -> None:
    """An xfail mark excuses a miss, but never a crash, a NaN or a regression."""
    is_miss = not row.regression and (row.measured is not None or row.meets_claim is not None)
    if row.verdict in ("fail", "error") and not is_miss and hasattr(report, "wasxfail"):
        del report.wasxfail
        report.outcome = "failed"


def _hand_over(item: pytest.Function, progress: Progress, report: pytest.TestReport) -> None:
    """Puts the test's result on its last report, in agreement with all that pytest has said."""
    if progress.row is None:  # The test was set up and never called, as by --setup-only.
        return
    row = _result(item, progress.errors[0]) if progress.errors else progress.row
    is_xfail = row.verdict in ("not-replicated", "inconclusive")
    if progress.failed and row.verdict != "error" and not (is_xfail and item.config.option.strict):
        if row.verdict != "fail":
            row.detail, row.meets_claim = row.detail or "pytest failed it", None
        row.verdict = "fail"
    elif progress.xfailed and row.verdict == "fail":
        row.verdict = "not-replicated"
    measured = "" if row.measured is None else repr(row.measured)
    shown = {"verdict": row.verdict, "measured": measured, "expected": row.expected}
    report.user_properties += [(key, visible(text)) for key, text in shown.items()]
    # These travel as JSON text, because an object that a worker cannot send makes its test vanish.
    facts = item.config.stash[STATE].facts()
    vars(report).update(cl33_row=row.model_dump_json(), cl33_facts=facts.model_dump_json())
