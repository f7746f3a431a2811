"""What one process of a run knows: the bundle, its cases, and what the tests have left behind."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import pytest

from cl33.audit.cases import Case, make_cases
from cl33.catalogue import Claim, claim_or_default
from cl33.report.schema import Passage
from cl33.runtime.bundle import Bundle

# The checkpoint, slice and device of a pass, and the place of its part in the run's order.
PassKey = tuple[str | None, str | None, str, int]


@dataclass
class State:
    bundle: Bundle
    cases: list[Case]
    declared: dict[str, Claim] = field(default_factory=dict)  # By the tests collected so far.
    planned: dict[PassKey, set[str]] = field(default_factory=dict)  # The cuts of each pass.
    files_reported: set[str] = field(default_factory=set)
    passage: Passage | None = None
    witness: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._by_test_id = {case.test_id: case for case in self.cases}
        self._by_claim: dict[str, list[Case]] = defaultdict(list)
        for case in self.cases:
            self._by_claim[case.entry.claim].append(case)

    def declare(self, claim: Claim) -> None:
        """A user's declaration can change its cases: their kind, devices and place in the core."""
        self.declared[claim.name] = claim
        if claim == claim_or_default(claim.name) or not self.cases_of(claim.name):
            return
        keys = {case.key for case in self.cases}
        devices = [case.device for case in self.cases if case.on_device]
        cases = make_cases(self.bundle, list(dict.fromkeys(devices)) or ["cpu"], self.declared)
        self.cases = [case for case in cases if case.key in keys]
        self.__post_init__()

    def cases_of(self, claim: str) -> list[Case]:
        return self._by_claim.get(claim, [])

    def case_of(self, node_id: str) -> Case | None:
        """Finds a test's case by the id in its brackets, among any other parameters there.

        The controller of a parallel run is told nothing about a test but its node id.
        """
        words = node_id.partition("::")[2].partition("[")[2].rpartition("]")[0].split("-")
        first_word = self.bundle.name.partition("-")[0]
        for start in (index for index, word in enumerate(words) if word.startswith(first_word)):
            for end in range(len(words), start, -1):
                if case := self._by_test_id.get("-".join(words[start:end])):
                    return replace(case, variant="-".join(words[:start] + words[end:]))
        return None


STATE = pytest.StashKey[State]()
