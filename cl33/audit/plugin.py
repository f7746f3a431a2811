"""The pytest plugin. It has no entry point, so it is inert wherever it is not named.

Turn it on with `-p cl33.audit.plugin`, or `pytest_plugins = ["cl33.audit.plugin"]` in a conftest.
"""

import pytest

from cl33.allocator import ask_for_huge_pages
from cl33.audit import collection, console, fixtures, options, outcomes, workers
from cl33.audit.cases import make_cases
from cl33.audit.controller import Controller
from cl33.audit.gating import open_gate
from cl33.audit.state import STATE, State
from cl33.errors import AuditError
from cl33.report.notation import visible

MARKERS = (
    "claim(name, cuts=(), optional=False): the test of the ledger entries with this claim."
    " `cl33.api.claim` sets it, and declares more",
    "core: Claim 1 on the frozen slice, Claim 2, and the integrity of the files that they need",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_report_header(config: pytest.Config) -> str:
    bundle = config.stash[STATE].bundle
    return visible(f"cl33: bundle {bundle.name}, ledger {bundle.ledger.name}")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.option.help:
        return
    ask_for_huge_pages()
    worker = getattr(config, "workerinput", None)
    try:
        bundle = options.open_bundle(config)
        config.stash[STATE] = state = State(bundle, make_cases(bundle, options.devices(config)))
        if worker is None:
            options.check_outputs(config, bundle)
            controller = Controller(config, state, open_gate(config, state))
            config.pluginmanager.register(controller, "cl33-controller")
            config.pluginmanager.register(console)
    except AuditError as error:
        raise pytest.UsageError(visible(str(error))) from error
    for module in (collection, fixtures, outcomes, workers):
        config.pluginmanager.register(module)
    workers.share_out(config)
