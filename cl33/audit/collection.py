"""Makes one test item for each ledger entry and device, and puts the headline claims first."""

import inspect
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import pytest

from cl33.audit.cases import Case
from cl33.audit.state import STATE, PassKey
from cl33.catalogue import (
    CUT_NAMED_BY_ENTRY,
    HEADLINE_PARTS,
    Claim,
    claim_named,
    claim_or_default,
    declared_by,
    statement_of,
)


def claim_of(test: Any) -> Claim | None:
    """Returns what `@claim` declares on a test, or what a bare `@mark.claim("name")` implies."""
    if declared := declared_by(test):
        return declared
    marks = getattr(test, "pytestmark", []) if inspect.isfunction(test) else []
    if not (mark := next((mark for mark in marks if mark.name == "claim"), None)):
        return None
    implied = claim_or_default(mark.args[0])
    return replace(
        implied,
        statement=statement_of(test) or implied.statement,
        cuts=tuple(mark.kwargs.get("cuts", ())),
        optional=bool(mark.kwargs.get("optional")),
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, obj: object) -> list[Any] | None:
    """A claim that the ledger does not make is no item at all."""
    if not (claim := claim_of(obj)):
        return None
    state = collector.config.stash[STATE]
    state.declare(claim)
    return None if state.cases_of(claim.name) else []


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not (claim := claim_of(metafunc.function)):
        return
    if "claim_case" not in metafunc.fixturenames:
        metafunc.fixturenames.append("claim_case")  # A test that checks nothing must still fail.
    cases = metafunc.config.stash[STATE].cases_of(claim.name)
    metafunc.parametrize("claim_case", [_parameter(case) for case in cases], indirect=True)


def _parameter(case: Case) -> Any:
    claim = case.claim
    marks = [pytest.mark.claim(claim.name, cuts=claim.cuts, optional=claim.optional)]
    marks += [pytest.mark.core] if case.core else []
    if case.entry.checkpoint:  # One worker gets all the cases that share a pass.
        group = f"{case.entry.checkpoint}.{case.entry.slice}.{case.device}"
        marks.append(pytest.mark.xdist_group(group.replace(":", "")))
    return pytest.param(case, id=case.test_id, marks=marks)


def item_case(item: pytest.Item) -> Case | None:
    callspec = getattr(item, "callspec", None)
    case: Case | None = callspec.params.get("claim_case") if callspec else None
    if case and callspec and callspec.id != case.test_id:
        return item.config.stash[STATE].case_of(f"::[{callspec.id}]")
    return case


def pass_key(case: Case) -> PassKey:
    """Each headline part gets a pass of its own, so that it waits for nothing that comes later."""
    return case.entry.checkpoint, case.entry.slice, case.device, _rank(case)


def _rank(case: Case) -> int:
    is_headline = case.kind == "measurement" and case.claim.part in HEADLINE_PARTS
    return HEADLINE_PARTS.index(case.claim.part) if is_headline else len(HEADLINE_PARTS)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    state = config.stash[STATE]
    if state.declared:
        _report_mismatches(session, items)
    yield  # Other plugins deselect by -k and -m here.
    if state.bundle.settings.quick:
        config.hook.pytest_deselected(items=[item for item in items if not _is_previewed(item)])
        items[:] = filter(_is_previewed, items)

    checkpoints = {name: place for place, name in enumerate(state.bundle.ledger.checkpoints)}

    def order(item: pytest.Item) -> tuple[int, str, int]:
        """Within a part of the paper, the cases that load the same model run together."""
        if not (case := item_case(item)):
            return len(HEADLINE_PARTS), "", -1
        return _rank(case), case.device, checkpoints.get(case.entry.checkpoint or "", -1)

    items.sort(key=order)
    for case in filter(None, map(item_case, items)):
        cuts = {case.entry.of if cut == CUT_NAMED_BY_ENTRY else cut for cut in case.claim.cuts}
        state.planned.setdefault(pass_key(case), set()).update(filter(None, cuts))


def _is_previewed(item: pytest.Item) -> bool:
    """A preview has the core figures that a sample can estimate, and none of the checks."""
    case = item_case(item)
    return bool(
        case
        and case.core
        and case.kind == "measurement"
        and case.entry.at_most is None
        and case.claim.limit is None
    )


def _report_mismatches(session: pytest.Session, items: list[pytest.Item]) -> None:
    """Sends them as a failed collection report, which a worker of a parallel run can pass on."""
    state = session.config.stash[STATE]
    problems = []
    for key, entry in state.bundle.ledger.rows.items():
        claim = state.declared.get(entry.claim) or claim_named(entry.claim)
        if claim and (objection := entry.objection(claim)):
            problems.append(f"rows.{key}: {objection}")
        elif not claim and state.cases_of(entry.claim):
            problems.append(
                f"rows.{key}: no test has the claim {entry.claim}; check its spelling, or add the"
                " folder with its test to the command"
            )
    tests: dict[str, set[str]] = {}
    for item in items:
        if case := item_case(item):
            tests.setdefault(case.entry.claim, set()).add(item.nodeid.partition("[")[0])
    problems += [f"several tests have the claim {name}" for name in tests if len(tests[name]) > 1]
    if problems:
        text = "\n".join(f"{state.bundle.ledger_path}: {problem}" for problem in problems)
        report = pytest.CollectReport(state.bundle.ledger_path.name, "failed", text, [])
        session.ihook.pytest_collectreport(report=report)
