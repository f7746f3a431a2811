"""Shortens pytest's own output before the summary."""

import pytest

from cl33.audit.collection import item_case


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """The summary names the weights and the JSON has the versions, so only -v needs a header."""
    if session.config.get_verbosity() <= 0:
        session.config.option.no_header = True


def pytest_collection_finish(session: pytest.Session) -> None:
    """Tests are ordered by claim and not by file, so a line for each file would fill the screen."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and all(map(item_case, session.items)):
        reporter.showfspath = False
