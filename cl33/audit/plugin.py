"""The pytest plugin. It has no entry point, so it is inert wherever it is not named.

Turn it on with `-p cl33.audit.plugin`, or `pytest_plugins = ["cl33.audit.plugin"]` in a conftest.
"""

from contextlib import ExitStack

import pytest

from cl33.audit import collection, fixtures, options, outcomes, workers
from cl33.audit.controller import Controller
from cl33.audit.state import STATE, State
from cl33.bundle.inputs import guarded_run
from cl33.errors import AuditError, visible
from cl33.process import tune_process
from cl33.report.schema import Report

MARKERS = (
    "claim(name, cuts=(), optional=False): the test of the ledger entries with this claim."
    " `cl33.api.claim` sets it, and declares more",
    "core: Claim 1 on the frozen slice, Claim 2, and the integrity of the files that they need",
    "xdist_group(name): the tests that share a pass, and so a worker",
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
    tune_process()
    if config.option.tbstyle == "auto":  # The long style would print a test's model and slice.
        config.option.tbstyle = "short"
    if config.get_verbosity() <= 0:  # The summary names the weights, and the JSON the versions.
        config.option.no_header = True
    try:
        state = config.stash.get(STATE, None) or _open(config)
    except AuditError as error:
        raise pytest.UsageError(visible(str(error))) from error
    config.stash[STATE] = state
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Controller(config, state), "cl33-controller")
    for module in (collection, fixtures, outcomes, workers):
        config.pluginmanager.register(module)
    workers.share_out(config)


def _open(config: pytest.Config) -> State:
    config.add_cleanup((stack := ExitStack()).close)
    stack.enter_context(guarded_run())
    state = State(options.open_bundle(config), options.devices(config))
    if not (worker := getattr(config, "workerinput", None)):
        options.refuse_bad_outputs(config, state.bundle)
        state.baseline = options.baseline(config, state.bundle)
    elif sent := worker["cl33_baseline"]:  # A worker on another machine lacks the file.
        state.baseline = Report.model_validate_json(sent)
    return state
