"""The gate: compares a run with a baseline, which is the report of an earlier run."""

import math
from collections.abc import Mapping
from pathlib import Path

from cl33.bundle.damage import WEIGHT_SUFFIXES
from cl33.bundle.release import REFERENCE
from cl33.catalogue import MEASURING, STUDIES
from cl33.errors import AuditError, visible
from cl33.measure.figure import ABSOLUTE_DRIFT
from cl33.report.files import read_report
from cl33.report.schema import Comparison, Report, Row, SliceFacts
from cl33.report.wording import figure_text

SLICE_FILES = (".npy", ".npz")
# A figure that was the paper's, or our threshold, must not quietly become the bundle's own.
BASIS_STRENGTH = {"frozen": 0, "ours": 1, "arithmetic": 2, "paper": 2}
DEVICES_AGREE = "devices-agree"
TRAINS_A_PROBE = "control.refit"  # Training takes another path on another device.


def read_baseline(path: Path, ledger_name: str) -> Report:
    baseline = read_report(path)
    if baseline.preview:
        raise AuditError(f"{path}: a preview by --quick cannot be a baseline; run a whole audit")
    if baseline.bundle.ledger != ledger_name:
        raise AuditError(
            f"{path}: a report on an unrelated bundle: its ledger is named"
            f" {baseline.bundle.ledger}, and this run's {ledger_name}"
        )
    if not any(row.measured is not None for row in baseline.rows):
        raise AuditError(f"{path}: holds no measured figure to compare with")
    return baseline


def with_regression(row: Row, slices: Mapping[str, SliceFacts], baseline: Report) -> Row:
    """Returns the result as a failure if it has regressed. An error stays an error."""
    before = next((one for one in baseline.rows if one.id == row.id), None)
    if not (found := visible(regression(before, row, baseline.slices, slices) if before else "")):
        return row
    detail = "; ".join(filter(None, (row.detail, f"regression: {found}")))
    verdict = "error" if row.verdict == "error" else "fail"
    return row.model_copy(update={"verdict": verdict, "detail": detail, "regression": found})


def failures_without_a_test(report: Report) -> dict[str, str]:
    """Returns what fails the gate and has no failed test of its own, such as a deleted entry."""
    comparison = report.comparison or Comparison()
    if not (comparison.regressions or comparison.compared):
        return {"baseline": "no figure of this run could be compared with the baseline"}
    failed, found = {row.id for row in report.rows if row.regression}, comparison.regressions
    return {name: f"regression: {name}: {found[name]}" for name in found if name not in failed}


def compare(old: Report, new: Report, core: Mapping[str, bool]) -> Comparison:
    """`core` has each key of the ledger as it is now, and says whether `-m core` selects it."""
    result = Comparison()
    rows = {row.id: row for row in new.rows}
    for before in old.rows:
        if after := rows.pop(before.id, None):
            both_measured = before.measured is not None and after.measured is not None
            result.compared += both_measured and before.kind in MEASURING
            if found := after.regression or regression(before, after, old.slices, new.slices):
                result.regressions[before.id] = found
                drift = min(before.drift, after.drift)
                if both_measured and figure_gap(before, after) > drift:
                    result.moved[before.id] = before.measured or 0.0, drift
            elif before.verdict != after.verdict:
                result.changes.append(f"{before.id}: {before.verdict} → {after.verdict}")
            elif before.expected != after.expected:
                result.changes.append(f"{before.id}: expected {before.expected} → {after.expected}")
        elif before.key not in {*core, DEVICES_AGREE}:
            # The paper's figures say nothing about our own model, so its ledger may lose them.
            is_misplaced = before.basis == "paper" and old.bundle.name == REFERENCE
            if before.verdict == "unmeasured" or is_misplaced:
                result.changes.append(f"{before.id}: no longer in the ledger")
            else:
                result.regressions[before.id] = f"{before.verdict} → missing from the ledger"
        elif before.core and not core.get(before.key, True):
            result.regressions[before.id] = "no longer part of the core audit"
        else:
            result.not_compared.append(before.id)
    result.changes += [f"{name}: new row" for name in rows]

    hashes = [
        report.bundle.files | {"ledger": report.bundle.ledger_sha256} for report in (old, new)
    ]
    result.changes += [f"sha256 of {line}" for line in _differences(hashes[0], hashes[1], 12)]
    result.changes += _differences(old.environment, new.environment, 80)
    if weights := changed_files(old, new.bundle.files, WEIGHT_SUFFIXES):
        line = f"the weights differ from the baseline's ({', '.join(weights)})"
        if result.regressions and is_another_model(old, new.bundle.files):
            line += ", and so do the slices; if that is intended, write a new baseline"
            return Comparison(regressions={"another model": line}, compared=result.compared)
        result.changes.insert(0, line)
    return result


def device_agreement(rows: list[Row]) -> Row | None:
    """Judges the largest gap, in drift tolerances. Returns None if no figure has both devices."""
    measured = [row for row in rows if row.measured is not None and row.claim != TRAINS_A_PROBE]
    on_cpu = {(row.key, row.variant): row for row in measured if row.device == "cpu"}
    gaps = {
        row.id: figure_gap(twin, row) / max(min(twin.drift, row.drift), 1e-12)
        for row in measured
        if row.device != "cpu" and (twin := on_cpu.get((row.key, row.variant)))
    }
    if not gaps:
        return None
    worst = max(gaps, key=gaps.__getitem__)
    apart = f"{worst} is {gaps[worst]:.3g} drift tolerances from the CPU's figure"
    return Row(
        id=f"{DEVICES_AGREE}-cpu",
        key=DEVICES_AGREE,
        claim="integrity.devices_agree",
        label="GPU against CPU",
        kind="integrity",
        statement="A GPU gives the figures that the CPU gives.",
        verdict="pass" if gaps[worst] <= 1 else "fail",
        measured=float(f"{gaps[worst]:.3g}"),
        expected="≤ 1",
        high=1,
        unit="gap",
        drift=1,
        source=f"the largest gap among {len(gaps)} figures, in drift tolerances",
        detail="" if gaps[worst] <= 1 else f"{apart}: suspect this machine or cl33, not the model",
    )


def changed_files(old: Report, hashes: Mapping[str, str], suffixes: tuple[str, ...]) -> list[str]:
    known = old.bundle.files
    names = (name for name in sorted(known.keys() & hashes.keys()) if name.endswith(suffixes))
    return [name for name in names if known[name] != hashes[name]]


def is_another_model(old: Report, hashes: Mapping[str, str]) -> bool:
    """With other weights and other slices, single figures say nothing, so one line is enough."""
    return all(changed_files(old, hashes, kind) for kind in (WEIGHT_SUFFIXES, SLICE_FILES))


def figure_gap(one: Row, other: Row) -> float:
    """Returns how far apart two measured figures are, beyond their ties."""
    (low, high), (other_low, other_high) = (
        row.ties or (row.measured or 0.0,) * 2 for row in (one, other)
    )
    return max(0.0, other_low - high, low - other_high)


def regression(
    old: Row, new: Row, old_slices: Mapping[str, SliceFacts], new_slices: Mapping[str, SliceFacts]
) -> str:
    """Returns every way in which a result is worse or weaker than the baseline's, or ""."""
    if other := _other_subject(old, new, old_slices, new_slices):
        return f"no longer the same check: {other}"
    found = _worse_verdict(old, new)
    if old.measured is not None and new.measured is not None:
        found += _moved(old, new, old.measured, new.measured) + _looser_entry(old, new)
    return "; ".join(found)


def _other_subject(
    old: Row, new: Row, old_slices: Mapping[str, SliceFacts], new_slices: Mapping[str, SliceFacts]
) -> str:
    for name in ("claim", "checkpoint", "of"):
        if getattr(old, name) != getattr(new, name):
            return f"{name} {getattr(old, name)} → {getattr(new, name)}"
    before, after = old_slices.get(old.slice or ""), new_slices.get(new.slice or "")
    if before is None or after is None or new.measured is None or old.measured is None:
        return "" if old.slice == new.slice else f"slice {old.slice} → {new.slice}"
    texts = [f"{one.rows} × {one.length} ids, {one.sha256[:12]}" for one in (before, after)]
    same = (before.sha256, before.rows) == (after.sha256, after.rows)
    return "" if same else f"its slice has other ids: {texts[0]} → {texts[1]}"


def _worse_verdict(old: Row, new: Row) -> list[str]:
    # A check that cannot fail is no pass. If a wider range made it so, `_looser_entry` objects.
    lost_pass = old.verdict == "pass" and new.verdict != "pass" and not new.cannot_fail
    # Up to release 0.4, a test passed under a ledger's looser threshold. Now it is an xfail.
    if new.verdict == "not-replicated" and new.claimed not in ("", new.expected):
        lost_pass &= bool(old.claimed and old.meets_claim)
    if lost_pass or (old.measured is not None and new.measured is None):
        return [f"{old.verdict} → {new.verdict}"]
    if new.on_miss and new.on_miss != old.on_miss:
        return [f"was {old.verdict}, and is now marked {new.on_miss}"]
    return []


def _moved(old: Row, new: Row, before: float, after: float) -> list[str]:
    # The stricter tolerance holds, or one change could move a figure and excuse it too.
    drift = min(old.drift, new.drift)
    if figure_gap(old, new) > drift:
        figures = " → ".join(figure_text(value, new.unit) for value in (before, after))
        return [f"{figures}: moved by {after - before:+.3g}, over its drift tolerance of {drift:g}"]
    # A relative tolerance grows with its figure, which is no widening.
    growth = max(1.0, abs(after / before)) if before and new.unit not in ABSOLUTE_DRIFT else 1.0
    if new.drift > 1.05 * growth * old.drift + 1e-12:
        return [f"drift tolerance widened: {old.drift:g} → {new.drift:g}"]
    return []


def _looser_entry(old: Row, new: Row) -> list[str]:
    found = []
    is_wider = _is_looser(old.low, new.low, -1) or _is_looser(old.high, new.high, 1)
    # A frozen study's range is its drift tolerance, which `_moved` has compared.
    is_drift = new.kind in STUDIES and new.is_frozen_figure and old.expected == new.expected
    if is_wider and not is_drift:
        ranges = " → ".join(row.expected or "none" for row in (old, new))
        found.append(f"expected range widened or moved: {ranges}")
    elif new.overruled and new.overruled not in (old.overruled, old.expected):
        found.append(f"expected range widened past our limit: {old.expected} → {new.overruled}")
    if _is_looser(old.fail_below, new.fail_below, -1) and new.on_miss:
        found.append(f"fail_below lowered: {old.fail_below} → {new.fail_below}")
    if _is_looser(old.caution_above, new.caution_above, 1):
        found.append(f"caution_above raised: {old.caution_above} → {new.caution_above}")
    if old.expected and BASIS_STRENGTH.get(new.basis, 0) < BASIS_STRENGTH.get(old.basis, 0):
        found.append(f"basis {old.basis} → {new.basis}")
    if old.kind == "arithmetic" and _is_looser(_spread(old), _spread(new), 1):
        found.append("its terms are given with fewer digits")
    return found


def _spread(row: Row) -> float:
    return row.ties[1] - row.ties[0] if row.ties else 0.0


def _is_looser(old: float | None, new: float | None, outwards: int) -> bool:
    if old is None or new is None:
        return old is not None
    return (new - old) * outwards > 0 and not math.isclose(old, new, rel_tol=1e-9)


def _differences(before: Mapping[str, str], after: Mapping[str, str], width: int) -> list[str]:
    return [
        f"{name}: {before[name][:width]} → {after[name][:width]}"
        for name in sorted(before.keys() & after.keys())
        if before[name] != after[name]
    ]
