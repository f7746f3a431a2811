"""From a ledger and a manifest to the rows of a run. No weights are opened."""

import re
from dataclasses import dataclass

from cl33.bundle.ledger import Entry
from cl33.bundle.manifest import MANIFEST
from cl33.errors import AuditError
from cl33.report.schema import MEASURING, Kind, Row, Verdict
from cl33.runtime.bundle import Bundle

_KINDS: dict[str, Kind] = {
    "integrity": "integrity",
    "control": "control",
    "inversion": "experiment",
    "tape": "experiment",
    "parity": "experiment",
    "witness": "witness",
    "arithmetic": "arithmetic",
}
CORE_CLAIMS = ("bottleneck.", "transcript.")


@dataclass(frozen=True)
class Case:
    bundle: str
    key: str
    entry: Entry
    device: str
    core: bool = False

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.entry.claim.partition(".")[0], "measurement")

    @property
    def row_id(self) -> str:
        return f"{self.key}-{self.device}"

    @property
    def expected(self) -> str:
        entry = self.entry
        if entry.printed is not None:
            return entry.printed + (f" ±{entry.slack:.0%}" if entry.slack else "")
        if entry.between:
            return "{:g} to {:g}".format(*entry.between)
        if entry.at_least is not None:
            return f"≥ {entry.at_least:g}" + ("×" if entry.claim == "bottleneck.floor" else "")
        return "" if entry.at_most is None else f"≤ {entry.at_most:g}"

    @property
    def test_id(self) -> str:
        label = self.expected if self.entry.claim != "integrity.manifest" else ""
        for sign, words in {
            "≥ ": "at_least_",
            "≤ ": "at_most_",
            "≈": "about_",
            "–": "_to_",
        }.items():
            label = label.replace(sign, words)
        label = label.partition(" ±")[0].replace("×", "x").replace(",", "").replace("%", "pct")
        parts = (self.bundle, self.key, label, self.device)
        return "-".join(re.sub(r"[^A-Za-z0-9_.:-]", "_", part) for part in parts if part)

    def row(self, verdict: Verdict, **fields: object) -> Row:
        entry = self.entry
        copied = ("claim", "checkpoint", "slice", "of", "basis", "source", "on_miss", "fail_below")
        return Row.model_validate(
            {name: getattr(entry, name) for name in copied}
            | {"id": self.row_id, "verdict": verdict, "expected": self.expected}
            | {"kind": self.kind, "device": self.device}
            | fields
        )


def make_cases(bundle: Bundle, devices: list[str]) -> list[Case]:
    """What needs a model's arithmetic is a row for each device; the rest is one row."""
    ledger = bundle.ledger
    entries = {**_manifest_entries(bundle), **ledger.rows}
    core = {key for key, entry in ledger.rows.items() if _is_core_claim(bundle, entry)}
    needed = {MANIFEST, *(name for name in bundle.tree.hashes if name.endswith(".py"))}
    needed = needed.union(*(_files(bundle, ledger.rows[key]) for key in core))
    cases = []
    for key, entry in entries.items():
        case = Case(bundle.name, key, entry, "cpu")
        is_core = key in core or (case.kind == "integrity" and _files(bundle, entry) <= needed)
        on_device = entry.checkpoint and case.kind in MEASURING
        cases += [
            Case(bundle.name, key, entry, device, is_core)
            for device in (devices if on_device else ["cpu"])
        ]
    return _with_distinct_ids(cases)


def _manifest_entries(bundle: Bundle) -> dict[str, Entry]:
    names: dict[str, str | None] = {f"file-{name}": name for name in sorted(bundle.tree.hashes)}
    if bundle.tree.folder:
        names["no-unlisted-file"] = None
    if clashes := names.keys() & bundle.ledger.rows.keys():
        raise AuditError(f"{bundle.ledger_path}: rows.{min(clashes)}: this key is the manifest's")
    return {
        key: Entry(claim="integrity.manifest", of=name, at_most=0.0, source=MANIFEST)
        for key, name in names.items()
    }


def _is_core_claim(bundle: Bundle, entry: Entry) -> bool:
    ledger = bundle.ledger
    if not (entry.claim.startswith(CORE_CLAIMS) and entry.checkpoint and entry.slice):
        return False
    return ledger.checkpoints[entry.checkpoint].core and ledger.slices[entry.slice].file is not None


def _files(bundle: Bundle, entry: Entry) -> set[str]:
    if entry.claim == "integrity.manifest":
        return {entry.of} if entry.of else set()
    names: list[str | None] = []
    if entry.checkpoint:
        checkpoint = bundle.ledger.checkpoints[entry.checkpoint]
        names += [checkpoint.file, checkpoint.probe]
    if entry.slice:
        names.append(bundle.ledger.slices[entry.slice].file or "WikiText")
    return set(filter(None, names))


def _with_distinct_ids(cases: list[Case]) -> list[Case]:
    """Test ids are ASCII, so two keys in another script can come out alike."""
    taken: set[str] = set()
    distinct = []
    for case in cases:
        while case.test_id in taken:
            case = Case(f"{case.bundle}_", case.key, case.entry, case.device, case.core)
        taken.add(case.test_id)
        distinct.append(case)
    return distinct
