"""The gate: a run against an earlier report."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from cl33.errors import AuditError
from cl33.report.drift import ABSOLUTE_DRIFT
from cl33.report.notation import figure_text
from cl33.report.schema import MEASURING, Report, Row, read_report


@dataclass
class Comparison:
    regressions: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # told, but no failure
    not_compared: list[str] = field(default_factory=list)
    compared: int = 0


def read_baseline(path: Path, ledger_name: str) -> Report:
    baseline = read_report(path)
    if baseline.bundle.ledger != ledger_name:
        raise AuditError(
            f"{path}: a report on an unrelated bundle: its ledger is named"
            f" {baseline.bundle.ledger}, and this run's {ledger_name}"
        )
    if not any(row.measured is not None for row in baseline.rows):
        raise AuditError(f"{path}: holds no measured figure to compare with")
    return baseline


def compare(old: Report, new: Report, ledger_keys: set[str]) -> Comparison:
    """`ledger_keys` tells a row that this run left out from one that no longer exists."""
    result = Comparison()
    rows = {row.id: row for row in new.rows}
    for before in old.rows:
        if after := rows.pop(before.id, None):
            result.compared += before.kind in MEASURING
            regressions = _regressions(before, after)
            result.regressions += [f"{before.id}: {line}" for line in regressions]
            if not regressions and before.verdict != after.verdict:
                result.changes.append(f"{before.id}: {before.verdict} → {after.verdict}")
            elif not regressions and before.expected != after.expected:
                result.changes.append(f"{before.id}: expected {before.expected} → {after.expected}")
        elif before.id.removesuffix(f"-{before.device}") in ledger_keys:
            result.not_compared.append(before.id)
        elif before.measured is not None:
            result.regressions.append(f"{before.id}: {before.verdict} → missing from the ledger")
        else:
            result.changes.append(f"{before.id}: {before.verdict} → missing from the ledger")
    result.changes += [f"{name}: new row" for name in rows]

    def changed(kind: str, before: dict[str, str], after: dict[str, str], width: int) -> None:
        result.changes += [
            f"{kind}{name}: {before[name][:width]} → {after[name][:width]}"
            for name in sorted(before.keys() & after.keys())
            if before[name] != after[name]
        ]

    ledgers = [{"ledger": report.bundle.ledger_sha256} for report in (old, new)]
    changed("sha256 of ", old.bundle.files | ledgers[0], new.bundle.files | ledgers[1], 12)
    changed("", old.environment, new.environment, 80)
    return result


def figure_gap(one: Row, other: Row) -> float:
    """How far apart two measured figures are, beyond their ties."""
    (low, high), (other_low, other_high) = (
        row.ties or (row.measured or 0.0,) * 2 for row in (one, other)
    )
    return max(0.0, other_low - high, low - other_high)


def _regressions(old: Row, new: Row) -> list[str]:
    found = []
    if (old.verdict == "pass" and new.verdict != "pass") or (
        old.measured is not None and new.measured is None
    ):
        found.append(f"{old.verdict} → {new.verdict}")
    elif old.verdict == "pass" and new.on_miss and not old.on_miss:
        found.append(f"passed, and is now marked {new.on_miss}")
    if old.measured is None or new.measured is None:
        return found

    # The stricter tolerance holds, or one change could move a figure and excuse it too.
    drift = min(old.drift, new.drift)
    # A relative tolerance grows with its figure, which is no widening.
    growth = abs(new.measured / old.measured) if old.measured else 1.0
    growth = 1.0 if new.unit in ABSOLUTE_DRIFT else max(1.0, growth)
    if figure_gap(old, new) > drift:
        before, after = (figure_text(value, new.unit) for value in (old.measured, new.measured))
        moved = (
            f"moved by {new.measured - old.measured:+.3g}, over its drift tolerance of {drift:g}"
        )
        found.append(f"{before} → {after}: {moved}")
    elif new.drift > 1.05 * growth * old.drift + 1e-12:
        found.append(f"drift tolerance widened: {old.drift:g} → {new.drift:g}")
    if _is_looser(old.low, new.low, -1) or _is_looser(old.high, new.high, 1):
        found.append(f"expected range widened or moved: {_range(old)} → {_range(new)}")
    if _is_looser(old.fail_below, new.fail_below, -1) and new.on_miss:
        found.append(f"fail_below lowered: {old.fail_below} → {new.fail_below}")
    return found


def _is_looser(old: float | None, new: float | None, outwards: int) -> bool:
    if old is None or new is None:
        return old is not None
    return (new - old) * outwards > 0 and not math.isclose(old, new, rel_tol=1e-9)


def _range(row: Row) -> str:
    return row.expected or "none"
