"""The pytest plugin. It has no entry point, so it is inert wherever it is not named.

Turn it on with `-p cl33.audit.plugin`, or `pytest_plugins = ["cl33.audit.plugin"]` in a conftest.
"""

import pytest

from cl33.allocator import tune_memory
from cl33.audit import collection, console, fixtures, options, outcomes, plan, workers
from cl33.audit.controller import Controller
from cl33.audit.gating import Gate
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
    tune_memory()
    if config.option.tbstyle == "auto":  # The long style would print a test's model and slice.
        config.option.tbstyle = "short"
    try:
        bundle = options.open_bundle(config)
        config.stash[STATE] = state = State(bundle, options.devices(config))
        if worker := getattr(config, "workerinput", None):
            state.gated = set(worker["cl33_gated"])
        else:
            options.refuse_bad_outputs(config, bundle)
            baseline = options.path_option(config, "baseline")
            gate = Gate(config, bundle, baseline) if baseline else None
            state.gated = {row.key for row in gate.baseline.rows} if gate else ()
            config.pluginmanager.register(Controller(config, state, gate), "cl33-controller")
            config.pluginmanager.register(console)
    except AuditError as error:
        raise pytest.UsageError(visible(str(error))) from error
    for module in (collection, fixtures, outcomes, plan, workers):
        config.pluginmanager.register(module)
    workers.share_out(config)
