"""Makes one test for each ledger entry and device, and puts the paper's claims first."""

import inspect
import re
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from cl33 import paths
from cl33.audit.cases import Case
from cl33.audit.state import STATE, PassKey
from cl33.catalogue import (
    CUT_NAMED_BY_ENTRY,
    HEADLINE_PARTS,
    STUDIES,
    Claim,
    built_in_claims,
    claim,
    claim_or_default,
    declared_by,
)
from cl33.errors import AuditError
from cl33.report.notation import visible


def claim_of(test: Any) -> Claim | None:
    """Returns what `@claim` declares on a test, or what a bare `@mark.claim("name")` implies."""
    marks = getattr(test, "pytestmark", []) if inspect.isfunction(test) else []
    mark = next((mark for mark in marks if mark.name == "claim"), None)
    if mark and not declared_by(test):
        implied = claim_or_default(mark.args[0])
        inherited = {name: getattr(implied, name) for name in ("kind", "core", "excusable")}
        claim(implied.name, implied.part, implied.label, **inherited | dict(mark.kwargs))(test)
    return declared_by(test)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, obj: Any) -> list[Any] | None:
    """A claim that the ledger does not make, or a study that nobody asked for, is no test."""
    if not (declared := claim_of(obj)):
        return None
    state = collector.config.stash[STATE]
    try:
        state.declare(declared, inspect.signature(obj).parameters)
    except AuditError as error:
        raise collector.CollectError(visible(str(error))) from error
    wanted = {case.key for case in _wanted(collector, obj, declared)}
    state.unrequested |= {case.key for case in state.cases_of(declared.name)} - wanted
    return None if wanted else []


def _wanted(node: Any, test: Any, declared: Claim) -> list[Case]:
    """One of our studies runs if a flag, a path, a word of -k or the baseline asks for it."""
    config, state = node.config, node.config.stash[STATE]
    option, cases = config.option, state.cases_of(declared.name)
    named = (Path(config.invocation_params.dir, word.partition("::")[0]) for word in config.args)
    if (
        state.only is not None
        or not node.path.resolve().is_relative_to(paths.STUDIES.resolve())
        or any(path.resolve() in (node.path.resolve(), paths.STUDIES.resolve()) for path in named)
        or any((option.studies, option.slow_controls, option.bits_per_byte, option.peer))
    ):
        return cases
    words = set(re.findall(r"[^\s()]+", option.keyword.lower())) - {"and", "or", "not"}

    def is_named(case: Case) -> bool:
        return any(
            word in f"{node.path.name} {test.__name__}[{case.test_id}]".lower() for word in words
        )

    return [
        case for case in cases if not case.is_study or case.key in state.gated or is_named(case)
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if not (declared := claim_of(metafunc.function)):
        return
    # Every claim needs this fixture, also one that does not ask for it.
    metafunc.fixturenames[:0] = {"claim_case"} - set(metafunc.fixturenames)
    cases = _wanted(metafunc.definition, metafunc.function, declared)
    metafunc.parametrize("claim_case", [_parameter(case) for case in cases], indirect=True)


def _parameter(case: Case) -> Any:
    marks = [pytest.mark.claim(case.claim.name)]
    marks += [pytest.mark.core] if case.core else []
    if case.entry.checkpoint:  # One worker gets all the cases that share a pass.
        group = f"{case.entry.checkpoint}.{case.entry.slice}.{case.device}"
        marks.append(pytest.mark.xdist_group(group.replace(":", "")))
    return pytest.param(case, id=case.test_id, marks=marks)


def item_case(item: pytest.Item) -> Case | None:
    callspec = getattr(item, "callspec", None)
    if callspec is None or "claim_case" not in callspec.params:
        return None
    # The case is the first parameter, because `pytest_generate_tests` above runs first.
    case: Case = replace(callspec.params["claim_case"], variant="-".join(callspec._idlist[1:]))
    return case


def pass_key(case: Case) -> PassKey:
    """Each claim of the paper gets a pass of its own, so that it waits for nothing after it."""
    return case.entry.checkpoint, case.entry.slice, case.device, _rank(case)


def _rank(case: Case) -> int:
    if case.claim.kind == "measurement" and case.claim.part in HEADLINE_PARTS:
        return HEADLINE_PARTS.index(case.claim.part)
    return len(HEADLINE_PARTS) + (case.claim.kind in STUDIES)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    state = config.stash[STATE]
    if state.declared and state.only is None:
        _report_mismatches(session, items)
    yield  # Other plugins deselect by -k and -m here.
    if state.bundle.settings.quick:
        config.hook.pytest_deselected(items=[item for item in items if not _is_previewed(item)])
        items[:] = filter(_is_previewed, items)

    checkpoints = {name: place for place, name in enumerate(state.bundle.ledger.checkpoints)}

    def order(item: pytest.Item) -> tuple[int, str, int]:
        """Within a claim, the cases that load the same model run together."""
        if not (case := item_case(item)):
            return len(HEADLINE_PARTS), "", -1
        return _rank(case), case.device, checkpoints.get(case.entry.checkpoint or "", -1)

    items.sort(key=order)
    for case in filter(None, map(item_case, items)):
        cuts = {case.entry.of if cut == CUT_NAMED_BY_ENTRY else cut for cut in case.claim.cuts}
        state.planned.setdefault(pass_key(case), set()).update(filter(None, cuts))


def _is_previewed(item: pytest.Item) -> bool:
    """A preview has the core figures that a sample can estimate, and no check against a limit."""
    if not (case := item_case(item)):
        return False
    row = case.row("reported")
    return case.core and row.kind == "measurement" and not (row.is_threshold and row.low is None)


def _report_mismatches(session: pytest.Session, items: list[pytest.Item]) -> None:
    """Sends them as a failed collection report, which a worker of a parallel run can pass on."""
    state = session.config.stash[STATE]
    problems = [
        f"rows.{key}: no test has the claim {entry.claim}; check its spelling, or add the folder"
        " with its test to the command"
        for key, entry in state.bundle.ledger.rows.items()
        if entry.claim not in state.declared and entry.claim not in built_in_claims()
    ]
    tests: dict[str, set[object]] = {}
    for item in items:
        if (case := item_case(item)) and isinstance(item, pytest.Function):
            tests.setdefault(case.entry.claim, set()).add((item.path, item.cls, item.originalname))
    problems += [f"several tests have the claim {name}" for name in tests if len(tests[name]) > 1]
    if problems:
        path = state.bundle.ledger_path
        text = "\n".join(visible(f"{path}: {problem}") for problem in problems)
        report = pytest.CollectReport(visible(path.name), "failed", text, [])
        session.ihook.pytest_collectreport(report=report)
