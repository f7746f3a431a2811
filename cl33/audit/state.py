"""What one process of a run knows: the bundle, its cases, and what the tests have left behind."""

from collections.abc import Collection
from dataclasses import dataclass, field

import pytest

from cl33.audit.cases import Case, make_cases
from cl33.bundle.ledger import Entry
from cl33.catalogue import Claim, built_in_claims, claim_or_default
from cl33.report.schema import Passage
from cl33.runtime.bundle import Bundle

# The checkpoint, slice and device of a pass, and the place of its part in the run's order.
PassKey = tuple[str | None, str | None, str, int]


@dataclass
class State:
    bundle: Bundle
    devices: list[str]
    only: Collection[str] | None = None  # If given, these entries run, studies too, and no others.
    gated: Collection[str] = ()  # The entries that the baseline holds.
    declared: dict[str, Claim] = field(default_factory=dict)  # By the tests collected so far.
    unrequested: set[str] = field(default_factory=set)  # The entries of studies that do not run.
    planned: dict[PassKey, set[str]] = field(default_factory=dict)  # The cuts of each pass.
    files_reported: set[str] = field(default_factory=set)
    passage: Passage | None = None

    def __post_init__(self) -> None:
        cases = make_cases(self.bundle, self.devices, self.declared)
        self.cases = [case for case in cases if self.only is None or case.key in self.only]

    def cases_of(self, claim: str) -> list[Case]:
        return [case for case in self.cases if case.entry.claim == claim]

    def declare(self, claim: Claim, fixtures: Collection[str]) -> None:
        """Takes in a user's declaration, which can change the kind and the devices of its cases.

        A user's test that expects nothing of the ledger needs no entry there. It gets the first
        checkpoint, and the first slice of the kind that it reads.
        """
        self.declared[claim.name], ledger = claim, self.bundle.ledger
        is_ours = claim.name in built_in_claims()
        if not (is_ours or "expected" in fixtures or self.cases_of(claim.name)):
            slices, decodes = ledger.slices, "decoding" in fixtures
            fitting = (
                key for key in slices if (slices[key].file or "").endswith(".npz") == decodes
            )
            entry = Entry.model_construct(
                claim=claim.name,
                checkpoint=next(iter(ledger.checkpoints), None),
                slice=next(fitting, None),
            )
            ledger.rows.setdefault(claim.name, entry)
        if not is_ours or claim != claim_or_default(claim.name):
            self.__post_init__()


STATE = pytest.StashKey[State]()
