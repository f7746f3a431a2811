"""What one process of a run knows, and the two forms in which it tells the controlling one."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest
from pydantic import BaseModel

from cl33.audit.cases import Case, make_cases
from cl33.bundle.ledger import Entry
from cl33.catalogue import Claim, built_in_claims, claim_or_default
from cl33.report.gate import is_another_model
from cl33.report.schema import Passage, Report, Row, SliceFacts, Training
from cl33.runtime.bundle import Bundle

if TYPE_CHECKING:
    from cl33.runtime.subject import Subject

# The checkpoint, slice and device of a pass, and the place of its part in the run's order.
PassKey = tuple[str | None, str | None, str, int]


class Plan(BaseModel):
    """What collection found. A test that never reports is recorded as an error."""

    entries: list[Row]  # Every entry on every device, in the ledger's order.
    tests: dict[str, Row]  # Those that were selected, by node id.
    unrequested: set[str]  # The keys of the studies that nobody asked for.
    needs: dict[str, dict[str, str]]


class Facts(BaseModel):
    """What a process has read, bound and run so far."""

    files: dict[str, str] = {}
    bindings: dict[str, list[str]] = {}
    training: dict[str, Training] = {}
    slices: dict[str, SliceFacts] = {}
    notes: dict[str, None] = {}
    resumed: dict[str, list[int]] = {}
    witness: dict[str, str] = {}
    protocol: dict[str, Any] = {}
    environment: dict[str, str] = {}
    passage: Passage | None = None

    def add(self, checkpoint: str, subject: "Subject") -> None:
        # These import torch, which a run that loads no model does not need.
        from cl33.measure import assumptions, decoding
        from cl33.measure.devices import device_name, precision
        from cl33.oplm.record import SHUFFLE_SEED

        if (weights := subject.weights).evidence:
            self.bindings[weights.name] = weights.evidence
            if pinned := weights.pinned:
                self.files[f"{pinned.repository}/{pinned.verified.file}"] = pinned.verified.sha256
        if weights.training:
            self.training[checkpoint] = Training(**weights.training)
        self.notes |= weights.notes
        self.witness |= weights.printed
        self.resumed |= subject.passes.resumed
        self.protocol = {
            "perplexity": "rows of T + 1 ids score T tokens; nats are summed in float64",
            "decoding": "every position, from the record rounded to float16",
            "ops_off": "Bs alone is zeroed",
            "readout_agreement_logits": assumptions.SAME_RESULT,
            "tie_margin": decoding.TIE_MARGIN,
            "swap_pairs": "every row",
            "shuffle_seed": SHUFFLE_SEED,
        }
        self.environment |= precision() | {f"device {subject.device}": device_name(subject.device)}

    def absorb(self, other: "Facts") -> None:
        """Workers report in any order, so nothing here may depend on it."""
        for name in Facts.model_fields.keys() - {"bindings", "passage"}:
            getattr(self, name).update(getattr(other, name))
        for name, evidence in other.bindings.items():
            self.bindings[name] = max(evidence, self.bindings.get(name, []), key=len)
        self.passage = self.passage or other.passage


@dataclass
class State:
    bundle: Bundle
    devices: list[str]
    only: Collection[str] | None = None  # If given, these entries run, studies too, and no others.
    baseline: Report | None = None
    declared: dict[str, Claim] = field(default_factory=dict)  # By the tests collected so far.
    unrequested: set[str] = field(default_factory=set)  # The entries of studies that do not run.
    planned: dict[PassKey, set[str]] = field(default_factory=dict)  # The cuts of each pass.
    files_reported: set[str] = field(default_factory=set)
    passage: Passage | None = None
    receipt: Report | None = None  # The controlling process puts it here at the end.

    def __post_init__(self) -> None:
        cases = make_cases(self.bundle, self.devices, self.declared)
        self.cases = [case for case in cases if self.only is None or case.key in self.only]

    @property
    def gated_by(self) -> Report | None:
        """The baseline, unless it is of another model, which gets one line for the whole run."""
        is_other = self.baseline and is_another_model(self.baseline, self.bundle.tree.hashes)
        return None if is_other else self.baseline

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

    def plan(self, selected: dict[str, Case]) -> Plan:
        needs: dict[str, dict[str, str]] = {}
        claimed = {case.claim.part or case.claim.name for case in self.cases if not case.is_study}
        for one in (built_in_claims() | self.declared).values():
            if one.essential and (one.part or one.name) in claimed:
                needs.setdefault(one.part or one.name, {})[one.name] = one.label or one.name
        uncollected = (case for case in self.cases if case.claim.name not in self.declared)
        not_run = "the run, or its worker, ended before this test did"
        return Plan(
            entries=[case.row("error") for case in self.cases],
            tests={name: case.row("error", detail=not_run) for name, case in selected.items()},
            unrequested=self.unrequested | {case.key for case in uncollected if case.is_study},
            needs=needs,
        )

    def slices(self) -> dict[str, SliceFacts]:
        return {
            name: SliceFacts(
                rows=len(one.ids), length=one.ids.shape[1], sha256=one.sha256, protocol=one.protocol
            )
            for name, one in self.bundle.slices.items()
        }

    def facts(self) -> Facts:
        """Each file's hash is sent once, since a bundle may have thousands."""
        facts = Facts(files=self.bundle.tree.found, slices=self.slices(), passage=self.passage)
        for (checkpoint, _), subject in self.bundle.subjects.items():
            facts.add(checkpoint, subject)
        facts.files = {name: facts.files[name] for name in facts.files.keys() - self.files_reported}
        self.files_reported |= facts.files.keys()
        return facts


STATE = pytest.StashKey[State]()
