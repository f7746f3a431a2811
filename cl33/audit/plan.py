"""What collection found. Under xdist only the workers collect, so they send this as JSON."""

import pytest
from pydantic import BaseModel

from cl33.audit.collection import item_case
from cl33.audit.state import STATE, State
from cl33.catalogue import built_in_claims
from cl33.report.schema import Row

NOT_RUN = "the run ended before this test"


class Plan(BaseModel):
    """Each row is the result that stands until its test has given a better one."""

    entries: list[Row]  # Every entry on every device, in the ledger's order.
    tests: dict[str, Row] = {}  # Those that were selected, by node id.
    unrequested: set[str] = set()  # The keys of the studies that nobody asked for.
    needs: dict[str, dict[str, str]] = {}

    @classmethod
    def of(cls, state: State, items: list[pytest.Item]) -> "Plan":
        cases = {item.nodeid: case for item in items if (case := item_case(item))}
        needs: dict[str, dict[str, str]] = {}
        for claim in (built_in_claims() | state.declared).values():
            if claim.essential:
                needs.setdefault(claim.part or claim.name, {})[claim.name] = (
                    claim.label or claim.name
                )
        uncollected = {case.key for case in state.cases if case.claim.name not in state.declared}
        studies = {case.key for case in state.cases if case.is_study}
        return cls(
            entries=[case.row("error") for case in state.cases],
            tests={name: case.row("error", detail=NOT_RUN) for name, case in cases.items()},
            unrequested=state.unrequested | (uncollected & studies),
            needs=needs,
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    plan = Plan.of(session.config.stash[STATE], session.items).model_dump_json()
    if worker := getattr(session.config, "workerinput", None):
        worker["cl33_channel"].send(plan)
    else:
        session.config.pluginmanager.getplugin("cl33-controller").take_plan(plan)
