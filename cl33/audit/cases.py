"""Turns a ledger and a manifest into the cases of a run. No weights are opened."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

from cl33.bundle.ledger import Entry
from cl33.bundle.manifest import MANIFEST
from cl33.catalogue import MANIFEST_CLAIM, MEASURING, Claim, Kind, claim_or_default
from cl33.errors import AuditError
from cl33.report.schema import Row, Verdict
from cl33.runtime.bundle import Bundle

_SIGNS_IN_IDS = {"≥ ": "at_least_", "≤ ": "at_most_", "≈": "about_", "–": "_to_"}
MAX_UNDERSCORES = 64
_COPIED = ("claim", "checkpoint", "slice", "of", "basis", "source", "on_miss", "fail_below")


@dataclass(frozen=True)
class Case:
    """One ledger entry on one device."""

    bundle: str
    key: str
    entry: Entry
    device: str
    core: bool = False
    declared: Claim | None = None  # A user's claim is known only once its test is collected.
    variant: str = ""  # The other parameters of a parametrised test.

    @property
    def claim(self) -> Claim:
        return self.declared or claim_or_default(self.entry.claim)

    @property
    def kind(self) -> Kind:
        return self.claim.kind

    @property
    def on_device(self) -> bool:
        """Whether it needs a model's arithmetic, and so is measured on each device."""
        return bool(self.entry.checkpoint) and self.kind in MEASURING

    @property
    def row_id(self) -> str:
        variant = f"[{self.variant}]" if self.variant else ""
        return f"{self.key}{variant}-{self.device}"

    @property
    def overruling_limit(self) -> float | None:
        """Our limit, where the ledger's range would accept more than that."""
        limit, bounds = self.claim.limit_for(self.entry.of), self.entry.bounds
        if limit is None or bounds is None:
            return None
        # A limit of zero is on a count, so a printed "0" that spans up to 0.5 accepts no more.
        return limit if (bounds[1] >= 1 if limit == 0 else bounds[1] > limit) else None

    @property
    def bounds(self) -> tuple[float, float] | None:
        limit = self.overruling_limit
        return self.entry.bounds if limit is None else (-math.inf, limit)

    @property
    def expected(self) -> str:
        limit = self.overruling_limit
        return self.stated if limit is None else f"≤ {limit:g}"

    @property
    def stated(self) -> str:
        """The range as the ledger gives it."""
        entry = self.entry
        if entry.printed is not None:
            return entry.printed + (f" ±{entry.slack:.0%}" if entry.slack else "")
        if entry.between:
            return "{:g} to {:g}".format(*entry.between)
        if entry.at_least is not None:
            # Test ids hold this, and are made before a user's declaration is known.
            return f"≥ {entry.at_least:g}{claim_or_default(entry.claim).sign}"
        return "" if entry.at_most is None else f"≤ {entry.at_most:g}"

    @property
    def test_id(self) -> str:
        label = "" if self.entry.claim == MANIFEST_CLAIM else self.stated
        for sign, words in _SIGNS_IN_IDS.items():
            label = label.replace(sign, words)
        label = label.partition(" ±")[0].replace("×", "x").replace(",", "").replace("%", "pct")
        parts = (self.bundle, self.key, label, self.device)
        return "-".join(re.sub(r"[^A-Za-z0-9_.:-]", "_", part) for part in parts if part)

    def row(self, verdict: Verdict, **fields: object) -> Row:
        """Returns this case's line of the report."""
        claim = self.claim
        return Row.model_validate(
            {name: getattr(self.entry, name) for name in (*_COPIED, "caution_above")}
            | {"id": self.row_id, "verdict": verdict, "expected": self.expected}
            | {"kind": claim.kind, "part": claim.part, "statement": claim.statement}
            | {"device": self.device, "core": self.core}
            | {"overruled": "" if self.overruling_limit is None else self.stated}
            | fields
        )


def make_cases(
    bundle: Bundle, devices: list[str], declared: dict[str, Claim] | None = None
) -> list[Case]:
    """`declared` holds the claims of a user's own tests, once they have been collected."""
    entries = {**_manifest_entries(bundle), **bundle.ledger.rows}
    cases = [
        Case(bundle.name, key, entry, "cpu", declared=(declared or {}).get(entry.claim))
        for key, entry in entries.items()
    ]
    core = {case.key for case in cases if _is_core(bundle, case)}
    needed = {MANIFEST, *(name for name in bundle.tree.hashes if name.endswith(".py"))}
    needed = needed.union(*(_files(bundle, entries[key]) for key in core))
    core |= {
        case.key
        for case in cases
        if case.kind == "integrity" and _files(bundle, case.entry) <= needed
    }
    return _with_distinct_ids(
        [
            replace(case, device=device, core=case.key in core)
            for case in cases
            for device in (devices if case.on_device else ["cpu"])
        ]
    )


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


def _with_distinct_ids(cases: list[Case]) -> list[Case]:
    """Test ids are ASCII, so keys in another script can come out alike.

    The first repeats get underscores after the bundle's name, and later ones a number.
    """
    repeats: Counter[str] = Counter()
    distinct = []
    for case in cases:
        count = repeats[test_id := case.test_id]
        repeats[test_id] += 1
        suffix = "_" * count if count <= MAX_UNDERSCORES else f"_{count}"
        distinct.append(replace(case, bundle=case.bundle + suffix))
    return distinct
