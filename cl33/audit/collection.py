"""Makes one test for each ledger entry and device, and puts the paper's claims first."""

import ast
import os
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from cl33 import paths
from cl33.audit.cases import Case
from cl33.audit.state import STATE, PassKey
from cl33.catalogue import (
    CUT_NAMED_BY_ENTRY,
    DECLARATIONS,
    HEADLINE_PARTS,
    STUDIES,
    Claim,
    built_in_claims,
    claim,
    claim_or_default,
    declared_by,
)
from cl33.errors import AuditError, visible

_VISITED = pytest.StashKey[set[Path]]()  # The Python files that pytest has looked at.
_COLLECTED = pytest.StashKey[dict[str, dict[str, Claim]]]()  # By the claim's name and node id.


def is_ours(path: Path) -> bool:
    return path.resolve().is_relative_to(paths.CLAIMS.resolve())


def pytest_sessionstart(session: pytest.Session) -> None:
    session.stash[_VISITED], session.stash[_COLLECTED] = set(), {}
    # xdist adds "@group" to the id that it prints, and pytest could not find that.
    session.config.args[:] = [re.sub(r"(?<=\])@[^\]]*$", "", one) for one in session.config.args]


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> None:
    if file_path.suffix == ".py" and not is_ours(file_path):
        parent.session.stash[_VISITED].add(file_path)


def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> Any:
    """Gives each module an id that can be typed again, also outside the root folder."""
    if is_ours(module_path):
        name = Path("claims", module_path.resolve().relative_to(paths.CLAIMS.resolve()))
    elif module_path.drive == parent.config.rootpath.drive:
        name = Path(os.path.relpath(module_path, parent.config.rootpath))
    else:
        name = module_path
    return pytest.Module.from_parent(parent, path=module_path, nodeid=name.as_posix())


def _claim_of(test: pytest.Function) -> Claim | None:
    """Returns what `@claim` declares on a test, or what a bare `@mark.claim("name")` implies."""
    if not declared_by(test.function) and (mark := test.get_closest_marker("claim")):
        implied = claim_or_default(mark.args[0])
        inherited = {name: getattr(implied, name) for name in ("kind", "core", "excusable")}
        declare = claim(implied.name, implied.part, implied.label, **inherited | dict(mark.kwargs))
        declare(test.function)
    return declared_by(test.function)


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    test, state = metafunc.definition, metafunc.config.stash[STATE]
    if not (declared := _claim_of(test)):
        return
    test.session.stash[_COLLECTED].setdefault(declared.name, {})[test.nodeid] = declared
    try:
        state.declare(declared, metafunc.fixturenames)
    except AuditError as error:
        raise pytest.Collector.CollectError(visible(str(error))) from error
    cases = state.cases_of(declared.name)
    if not _studies_are_wanted(test):
        gated = {row.key for row in state.baseline.rows} if state.baseline else set()
        state.unrequested |= {case.key for case in cases if case.is_study} - gated
    wanted = [_parameter(case) for case in cases if case.key not in state.unrequested]
    metafunc.parametrize("claim_case", wanted, indirect=True)


def _studies_are_wanted(test: pytest.Function) -> bool:
    option = test.config.option
    return (
        test.config.stash[STATE].only is not None
        or not test.path.resolve().is_relative_to(paths.STUDIES.resolve())
        or any(map(test.session.isinitpath, (test.path, test.path.parent)))
        or any((option.studies, option.slow_controls, option.bits_per_byte, option.peer))
    )


def _parameter(case: Case) -> Any:
    marks = [pytest.mark.claim(case.claim.name)]
    marks += [pytest.mark.core] if case.core else []
    if case.entry.checkpoint:  # One worker gets all the cases that share a pass.
        group = f"{case.entry.checkpoint}.{case.entry.slice}.{case.device}"
        marks.append(pytest.mark.xdist_group(group.replace(":", "")))
    return pytest.param(case, id=case.test_id, marks=marks)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem() -> Generator[None, Any, Any]:
    """A claim that the ledger does not make, or a study that nobody asked for, is no test."""
    made = yield
    if not isinstance(made, list):
        return made
    return [one for one in made if item_case(one) or "claim_case" not in _parameters(one)]


def _parameters(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def item_case(item: Any) -> Case | None:
    if not isinstance(case := _parameters(item).get("claim_case"), Case):
        return None
    # The case is the first parameter, because `pytest_generate_tests` above runs first.
    return replace(case, variant="-".join(item.callspec._idlist[1:]))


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
    if problems := "\n".join(map(visible, _mismatches(session))):
        report = pytest.CollectReport(
            visible(state.bundle.ledger_path.name), "failed", problems, []
        )
        session.ihook.pytest_collectreport(report=report)
    if state.only is not None:
        items[:] = filter(item_case, items)
    yield  # Other plugins deselect by -k and -m here.
    if state.bundle.settings.quick:
        config.hook.pytest_deselected(items=[item for item in items if not _is_previewed(item)])
        items[:] = filter(_is_previewed, items)

    checkpoints = {name: place for place, name in enumerate(state.bundle.ledger.checkpoints)}

    def order(item: pytest.Item) -> tuple[bool, int, str, int]:
        """Users' claims come after ours. Within a claim, the cases of one model run together."""
        if not (case := item_case(item)):  # It goes last, as it may leave a model changed.
            return True, sys.maxsize, "", -1
        model = checkpoints.get(case.entry.checkpoint or "", -1)
        return not is_ours(item.path), _rank(case), case.device, model

    items.sort(key=order)
    for case in filter(None, (item_case(item) for item in items if is_ours(item.path))):
        cuts = {case.entry.of if cut == CUT_NAMED_BY_ENTRY else cut for cut in case.claim.cuts}
        state.planned.setdefault(pass_key(case), set()).update(filter(None, cuts))


def _is_previewed(item: pytest.Item) -> bool:
    """A preview has the core figures that a sample can estimate, and no check against a limit."""
    if not (case := item_case(item)):
        return False
    claim = case.claim
    return case.core and claim.kind == "measurement" and claim.excusable and not claim.optional


def _mismatches(session: pytest.Session) -> Iterator[str]:
    """Yields each claim with several tests, each that is not collected, and each that has none."""
    config, collected = session.config, session.stash[_COLLECTED]
    for name in (name for name, tests in collected.items() if len(tests) > 1):
        yield f"several tests have the claim {name}: {', '.join(collected[name])}"
    if session.testsfailed or config.getoption("lf", False) or "::" in "".join(config.args):
        return  # pytest has not looked at every test.
    seen = [one for tests in collected.values() for one in tests.values()]
    for path in sorted(session.stash[_VISITED]):
        declared = DECLARATIONS.get(path.resolve(), {})
        for (line, name), one in declared.items():
            if one not in seen:
                yield (
                    f"{path}:{line}: pytest does not collect the claim {name}; its function needs a"
                    " name of its own that starts with test_, and any class one with Test and no"
                    " base from unittest"
                )
        if not declared and _spells_a_claim(path):
            yield f"{path}: pytest does not collect its claims; name the file test_*.py"
    bundle = config.stash[STATE].bundle
    for key, entry in bundle.ledger.rows.items() if collected else ():
        is_known = entry.claim in collected or entry.claim in built_in_claims()
        if not is_known and config.stash[STATE].only is None:
            yield (
                f"{bundle.ledger_path}: rows.{key}: no test has the claim {entry.claim}; check its"
                " spelling, or add the folder with its test to the command"
            )


def _spells_a_claim(path: Path) -> bool:
    """For a file that nothing has imported, and that so has declared nothing."""
    with suppress(SyntaxError, ValueError):
        tests = ast.parse(source).body if b"@claim(" in (source := path.read_bytes()) else []
        marks = (mark for test in tests for mark in getattr(test, "decorator_list", ()))
        return any(ast.unparse(mark).startswith("claim(") for mark in marks)
    return False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """Under xdist only the workers collect, so they send the plan to the controlling process."""
    cases = {item.nodeid: case for item in session.items if (case := item_case(item))}
    plan = session.config.stash[STATE].plan(cases).model_dump_json()
    if worker := getattr(session.config, "workerinput", None):
        worker["cl33_channel"].send(plan)
    else:
        session.config.pluginmanager.getplugin("cl33-controller").take_plan(plan)
