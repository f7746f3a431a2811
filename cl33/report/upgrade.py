"""Fills in what reports before release 0.4 did not store. No other code knows of them.

The tables say what the claims were at that time, so they never change.
"""

import re

from cl33.catalogue import ABLATION, CLAIM_1, CLAIM_2, GRID, HEADLINE_PARTS, MEASURING
from cl33.ranges import Range
from cl33.report.schema import SUTHERLAND, Report, Row

_PUBLISHED_LEDGERS = (
    "ae46137244d2e672f22886b4b5acbe55712dd07650970e6d526255f55218d03e",
    "ad712d99713dd54e35721ff4008df2d362e1079691bb98f7853fc3e3535f6454",
)
_PARTS = {
    r"transcript\.|control\.(majority|shuffled|stream|frequency|unseen|refit)$": CLAIM_2,
    r"bottleneck\.|control\.": CLAIM_1,
    r"grid\.": GRID,
    r"tape\.": "§5",
    r"inversion\.": "§7",
    r"lens\.": "§9",
    r"parity\.": "Table 1b",
    r"ablation\.": ABLATION,
}
_NO_CHANGE = Range.compared("<=", 1e-4)
_THRESHOLDS = {
    "bottleneck.floor": ("zeroing them raises perplexity", Range.compared(">=", 100)),
    "bottleneck.no_bypass": ("no token gets around them", _NO_CHANGE),
    "bottleneck.causal": ("no later token leaks back", _NO_CHANGE),
    "transcript.floor": ("top-1, all sources", Range.compared(">=", 0.8)),
    "transcript.record_only": ("the probe sees nothing else", _NO_CHANGE),
}
_FLOOR, _TOTAL = "transcript.floor", "transcript.total_top1"


def upgraded(report: Report) -> Report:
    thresholds = dict(_THRESHOLDS)
    stated = {row.claim for row in report.rows if row.bears_on_claim}
    if _TOTAL in stated and _FLOOR not in stated:  # The published ledger had no floor of its own.
        thresholds[_TOTAL] = thresholds.pop(_FLOOR)
    for name, (label, _) in thresholds.items():
        report.needs.setdefault(_part(name), {})[name] = label

    for row in report.rows:
        row.key = row.id.removesuffix(f"-{row.device}")
        if found := re.fullmatch(r"(.+?)\[(.*)\]", row.key) if row.kind != "integrity" else None:
            row.key, row.variant = found.groups()
        row.part = row.part or _part(row.claim)
        row.core |= report.command.endswith(" -m core") and row.kind in MEASURING
        row.label, claimed = thresholds.get(row.claim, (row.claim, None))
        if row.bears_on_claim:
            row.claimed = claimed.shown(row.unit) if claimed else ""
            row.meets_claim = _meets_claim(row, claimed)

    ran, bundle = {row.key for row in report.rows}, report.bundle
    report.is_selection = any(name.rpartition("-")[0] not in ran for name in report.left_out)
    bundle.is_published_ledger = bundle.ledger_sha256 in _PUBLISHED_LEDGERS
    report.paper = SUTHERLAND if bundle.is_published_ledger else ""
    if report.passage:
        report.passage.is_gpt2 = bundle.name == "reference" or bundle.is_published_release
    return report


def _part(claim: str) -> str:
    return next((part for prefix, part in _PARTS.items() if re.match(prefix, claim)), claim)


def _meets_claim(row: Row, claimed: Range | None) -> bool | None:
    if row.measured is None or row.verdict in ("error", "inconclusive", "unmeasured"):
        return None
    is_met = row.verdict in ("pass", "reported")
    if claimed:
        return claimed.covers(row.measured, row.measured) and (is_met or row.is_threshold)
    is_own_threshold = row.is_threshold and row.part in HEADLINE_PARTS
    return None if is_met and (is_own_threshold or row.cannot_fail) else is_met
