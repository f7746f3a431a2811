"""What one process of a run knows: the bundle, its rows, and what the tests have left behind."""

from dataclasses import dataclass, field
from functools import cached_property

import pytest

from cl33.audit.cases import Case
from cl33.report.schema import Passage
from cl33.runtime.bundle import Bundle


@dataclass
class State:
    bundle: Bundle
    cases: list[Case]
    claims_seen: set[str] = field(default_factory=set)
    planned: dict[tuple[str | None, str | None, str], set[str]] = field(default_factory=dict)
    files_told: set[str] = field(default_factory=set)
    passage: Passage | None = None
    witness: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _by_test_id(self) -> dict[str, Case]:
        return {case.test_id: case for case in self.cases}

    def case_of(self, node_id: str) -> Case | None:
        """By the id in brackets, which is all that the controller of a parallel run is told."""
        return self._by_test_id.get(node_id.rpartition("[")[2].partition("]")[0])


STATE = pytest.StashKey[State]()
