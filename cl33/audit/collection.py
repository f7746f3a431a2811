"""Makes one test item for each ledger entry and device, and orders them by what they load."""

import inspect
import re
from collections.abc import Generator
from typing import Any

import pytest

from cl33 import paths
from cl33.audit.cases import Case
from cl33.audit.state import STATE

# Files are judged first, so that a damaged one is named before anything needs it.
_FIRST = ("integrity.manifest",)


def claim_mark(holder: Any) -> pytest.Mark | None:
    marks = getattr(holder, "pytestmark", []) if inspect.isfunction(holder) else []
    return next((mark for mark in marks if mark.name == "claim"), None)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, obj: object) -> list[Any] | None:
    """A claim that the ledger does not make is no item at all."""
    if not (mark := claim_mark(obj)):
        return None
    state = collector.config.stash[STATE]
    state.claims_seen.add(mark.args[0])
    return None if any(case.entry.claim == mark.args[0] for case in state.cases) else []


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not (mark := claim_mark(metafunc.function)):
        return
    if "claim_case" not in metafunc.fixturenames:
        metafunc.fixturenames.append("claim_case")  # so that a test which checks nothing can fail
    cases = [
        case for case in metafunc.config.stash[STATE].cases if case.entry.claim == mark.args[0]
    ]
    metafunc.parametrize("claim_case", [_parameter(case) for case in cases], indirect=True)


def _parameter(case: Case) -> Any:
    marks = [pytest.mark.core] if case.core else []
    if case.entry.checkpoint:  # one worker gets all the rows that share a pass
        group = f"{case.entry.checkpoint}.{case.entry.slice}.{case.device}"
        marks.append(pytest.mark.xdist_group(group.replace(":", "")))
    return pytest.param(case, id=case.test_id, marks=marks)


def _built_in_claims() -> set[str]:
    sources = (path.read_text(encoding="utf-8") for path in paths.CLAIMS.glob("test_*.py"))
    return {name for text in sources for name in re.findall(r'mark\.claim\(\s*"([\w.]+)"', text)}


def item_case(item: pytest.Item) -> Case | None:
    case: Case | None = getattr(getattr(item, "callspec", None), "params", {}).get("claim_case")
    return case


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    state = config.stash[STATE]
    if state.claims_seen:
        _report_mismatches(session, items)
    yield  # -k and -m have now had their say

    checkpoints = [None, *state.bundle.ledger.checkpoints]

    def order(item: pytest.Item) -> tuple[bool, str, int]:
        if not (case := item_case(item)):
            return True, "", 0
        return case.entry.claim not in _FIRST, case.device, checkpoints.index(case.entry.checkpoint)

    items.sort(key=order)
    for item in items:
        if (case := item_case(item)) and (mark := item.get_closest_marker("claim")):
            cuts = {case.entry.of if cut == "of" else cut for cut in mark.kwargs.get("cuts", ())}
            key = (case.entry.checkpoint, case.entry.slice, case.device)
            state.planned.setdefault(key, set()).update(filter(None, cuts))


def _report_mismatches(session: pytest.Session, items: list[pytest.Item]) -> None:
    """As failed collection reports, which a worker of a parallel run can pass on."""
    state = session.config.stash[STATE]
    known = state.claims_seen | _built_in_claims()
    problems = [
        f"rows.{key}: no test has the claim {entry.claim}; check its spelling, or add the folder"
        " with its test to the command"
        for key, entry in state.bundle.ledger.rows.items()
        if entry.claim not in known
    ]
    tests: dict[str, set[str]] = {}
    for item in items:
        if case := item_case(item):
            tests.setdefault(case.entry.claim, set()).add(item.nodeid.partition("[")[0])
    problems += [f"several tests have the claim {name}" for name in tests if len(tests[name]) > 1]
    if problems:
        text = "\n".join(f"{state.bundle.ledger_path}: {problem}" for problem in problems)
        report = pytest.CollectReport(state.bundle.ledger_path.name, "failed", text, [])
        session.ihook.pytest_collectreport(report=report)
