"""Shapes pytest's own output around our report: its header, progress and last line."""

from collections.abc import Generator
from typing import Any

import pytest

from cl33.audit.collection import item_case
from cl33.report.schema import Row
from cl33.report.summary import is_own_figure


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """The report names the bundle and the receipt has the versions, so only -v needs a header."""
    if session.config.get_verbosity() <= 0:
        session.config.option.no_header = True


def pytest_collection_finish(session: pytest.Session) -> None:
    """Cases are ordered by claim and not by file, so a line for each file would fill the screen."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and all(map(item_case, session.items)):
        reporter.showfspath = False


@pytest.hookimpl(wrapper=True)
def pytest_report_teststatus(report: pytest.TestReport) -> Generator[None, Any, Any]:
    """Only a threshold counts as "passed". Other passes are counted by what they mean."""
    category, letter, word = yield
    if category == "passed" and (text := getattr(report, "cl33_row", None)):
        category = _category_of_a_pass(Row.model_validate_json(text))
    return category, letter, word


def _category_of_a_pass(row: Row) -> str:
    if row.kind in ("integrity", "arithmetic", "witness"):
        return "consistent"
    if is_own_figure(row):
        return "unchanged"
    return "matched" if row.basis == "paper" else "passed"
