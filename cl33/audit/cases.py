"""Turns a ledger and a manifest into the cases of a run. No weights are opened."""

import math
from dataclasses import dataclass, replace

from cl33.bundle.ledger import Entry
from cl33.bundle.manifest import MANIFEST
from cl33.catalogue import MANIFEST_CLAIM, MEASURING, STUDIES, Claim, claim_or_default
from cl33.errors import AuditError
from cl33.measure.figure import drift_tolerance
from cl33.ranges import Range
from cl33.report.schema import Row, Verdict
from cl33.runtime.bundle import Bundle

_IN_IDS = str.maketrans(
    {"≥": "at_least", "≤": "at_most", "≈": "about_", "–": "_to_", "×": "x", "%": "pct"}
    | {" ": "_", ",": ""}
)
# These are added to a printed figure's rounding, because two fp32 kernels differ by more than that.
RELATIVE_SLACK = {"perplexity": 1e-4, "ratio": 1e-4}
ABSOLUTE_SLACK = {"bits": 1e-4}
_COPIED = ("claim", "checkpoint", "slice", "of", "basis", "source", "reason")
_COPIED_MARKS = ("on_miss", "fail_below", "caution_above")


@dataclass(frozen=True)
class Case:
    """One ledger entry on one device. Each case is one test."""

    bundle: str
    key: str
    entry: Entry
    claim: Claim
    device: str = "cpu"
    core: bool = False
    variant: str = ""  # The other parameters of a parametrised test.

    @property
    def on_device(self) -> bool:
        """Whether it needs a model's arithmetic, and so is measured on each device."""
        return bool(self.entry.checkpoint) and self.claim.kind in MEASURING

    @property
    def is_study(self) -> bool:
        """Whether it runs only on request. A study of which a ledger states a range always runs."""
        is_stated = self.entry.range and not self.entry.is_frozen_figure
        return self.claim.kind in STUDIES and not is_stated

    def accepted(self, unit: str) -> Range | None:
        """Returns the ledger's range, in which a printed figure has room for other CPUs."""
        if not (stated := self.entry.range) or not stated.is_printed:
            return stated
        middle = abs(stated.low + stated.high) / 2
        slack = ABSOLUTE_SLACK.get(unit, 0.0) + RELATIVE_SLACK.get(unit, 0.0) * middle
        if self.claim.kind in STUDIES and self.entry.basis == "frozen":
            slack = drift_tolerance(middle, unit, self.entry.drift)
        return stated._replace(low=stated.low - slack, high=stated.high + slack)

    def held_to(self, claimed: Range | None, unit: str) -> Range | None:
        """Chooses between the ledger's range and the threshold that is `claimed` in the test."""
        if (stated := self.accepted(unit)) is None or claimed is None or self.claim.excusable:
            return stated or claimed
        # A limit of zero is on a count, so a printed "0" that spans up to 0.5 accepts no more.
        is_as_strict = stated.high < 1 if claimed.high == 0 else claimed.covers(*stated[:2])
        return stated if is_as_strict else claimed

    @property
    def test_id(self) -> str:
        """Shows the ledger's range, above all where the test's name shows another."""
        held, claimed = self.held_to(self.claim.threshold, self.claim.unit), self.claim.threshold
        label = held.shown(self.claim.unit).partition(" ±")[0] if held else ""
        if held and claimed:
            is_same = held[:2] == claimed[:2] or claimed.high == 0
            label = "" if is_same else f"but the ledger asks {label}"
        parts = (self.bundle, self.key, label.translate(_IN_IDS), self.device)
        return "-".join(filter(None, parts))

    def row(
        self, verdict: Verdict, unit: str = "", claimed: Range | None = None, **fields: object
    ) -> Row:
        """Returns this case's result. Without a figure's `unit`, the declaration stands in."""
        claim, stated = self.claim, self.entry.range
        variant = f"[{self.variant}]" if self.variant else ""
        unit, claimed = (unit, claimed) if unit else (claim.unit, claim.threshold)
        held = self.held_to(claimed, unit)
        ends = held[:2] if held else (-math.inf, math.inf)
        low, high = (float(f"{end:.12g}") if math.isfinite(end) else None for end in ends)
        return Row.model_validate(
            {name: getattr(self.entry, name) for name in _COPIED + _COPIED_MARKS}
            | {"id": f"{self.key}{variant}-{self.device}", "key": self.key, "verdict": verdict}
            | {"variant": self.variant, "device": self.device, "core": self.core}
            | {"kind": claim.kind, "statement": claim.statement, "decimals": claim.decimals}
            | {"part": claim.part or claim.name, "label": claim.label or claim.name}
            | {"expected": held.shown(unit) if held else "", "low": low, "high": high}
            | {"claimed": claimed.shown(unit) if claimed else "", "unit": unit}
            | {"overruled": stated.text if stated and held is claimed else ""}
            | fields
        )


def make_cases(
    bundle: Bundle, devices: list[str], declared: dict[str, Claim] | None = None
) -> list[Case]:
    """`declared` holds the claims of a user's own tests, once they have been collected."""
    entries, cases = {**_manifest_entries(bundle), **bundle.ledger.rows}, []
    for key, entry in entries.items():
        claim = (declared or {}).get(entry.claim) or claim_or_default(entry.claim)
        if not claim.excusable and (entry.on_miss or entry.slack):
            cause = f"{entry.claim} cannot carry on_miss or slack"
            raise AuditError(f"{bundle.ledger_path}: rows.{key}: {cause}")
        cases.append(Case(bundle.name, key, entry, claim))
    core = {case.key for case in cases if _is_core(bundle, case)}
    needed = {MANIFEST, *(name for name in bundle.tree.hashes if name.endswith(".py"))}
    needed = needed.union(*(_files(bundle, entries[key]) for key in core))
    core |= {
        case.key
        for case in cases
        if case.claim.kind == "integrity" and _files(bundle, case.entry) <= needed
    }
    return [
        replace(case, device=device, core=case.key in core)
        for case in cases
        for device in (devices if case.on_device else ["cpu"])
    ]


def _manifest_entries(bundle: Bundle) -> dict[str, Entry]:
    names: dict[str, str | None] = {f"file-{name}": name for name in sorted(bundle.tree.hashes)}
    if bundle.tree.folder:
        names["no-unlisted-file"] = None
    if clashes := names.keys() & bundle.ledger.rows.keys():
        raise AuditError(f"{bundle.ledger_path}: rows.{min(clashes)}: this key is the manifest's")
    return {
        key: Entry(claim=MANIFEST_CLAIM, of=name, at_most=0.0, source=MANIFEST)
        for key, name in names.items()
    }


def _is_core(bundle: Bundle, case: Case) -> bool:
    ledger, entry = bundle.ledger, case.entry
    if not (case.claim.core and entry.checkpoint and entry.slice):
        return False
    return ledger.checkpoints[entry.checkpoint].core and ledger.slices[entry.slice].file is not None


def _files(bundle: Bundle, entry: Entry) -> set[str]:
    if entry.claim == MANIFEST_CLAIM:
        return {entry.of} if entry.of else set()
    names: list[str | None] = []
    if entry.checkpoint:
        checkpoint = bundle.ledger.checkpoints[entry.checkpoint]
        names += [checkpoint.file, checkpoint.probe]
    if entry.slice:
        names.append(bundle.ledger.slices[entry.slice].file or "WikiText")
    return set(filter(None, names))
