"""The one rule that gives a claim its verdict, from the results of its tests."""

from collections.abc import Iterator

from cl33.bundle.release import REFERENCE
from cl33.catalogue import CLAIM_1, CLAIM_2
from cl33.report.schema import BY_DESIGN, STATEMENTS, ClaimSummary, ClaimVerdict, Report, Row

_OPEN = {"pass": "met only the ledger's own threshold", "fail": "its test failed"}


def summarise(report: Report) -> list[ClaimSummary]:
    """Judges each claim. Claim 1 and Claim 2 are always listed, if only as not claimed."""
    parts: dict[str, list[Row]] = {part: [] for part in STATEMENTS}
    for row in report.rows:
        if row.kind in ("measurement", "experiment"):
            parts.setdefault(row.part, []).append(row)
    return [
        _claim(report, part, rows)
        for part, rows in parts.items()
        if rows or part in (CLAIM_1, CLAIM_2)
    ]


def _could_not_measure(row: Row) -> bool:
    return row.verdict in ("error", "fail") and row.measured is None


def _claim(report: Report, part: str, rows: list[Row]) -> ClaimSummary:
    """FAIL if a figure missed the claim, PASS if nothing is left open, else NOT SETTLED."""
    verdict: ClaimVerdict
    caveats: list[str] = []
    deciding = [row for row in rows if row.bears_on_claim or _could_not_measure(row)]
    misses = [row for row in rows if row.meets_claim is False]
    known = bool(misses) and all(row.verdict != "fail" for row in misses)
    if report.preview:
        verdict, caveats = "not settled", ["a preview on a sample of the rows"]
    elif misses:
        verdict = "does not hold"
        reasons = (row.reason or "its ledger or its test allows the miss" for row in misses)
        caveats = list(dict.fromkeys(reasons)) if known else []
    elif part in (CLAIM_1, CLAIM_2) and not report.bundle.has_operators:
        verdict, caveats = "unmeasured", ["a plain model has no operators"]
    elif not deciding and part not in report.needs:  # Nothing was claimed.
        verdict = "reported" if any(row.measured is not None for row in rows) else "unmeasured"
    elif caveats := list(dict.fromkeys(_left_open(report, part, rows, deciding))):
        verdict = "not settled"
    else:
        verdict = "holds"
        if omitted := sum(one.part == part for one in report.omitted):
            caveats = [f"{omitted} of its tests outside the core were not selected"]
    caveats += _by_design(report) if part == CLAIM_1 and verdict == "holds" else []
    own = {row.statement.rstrip(".") for row in rows}  # A user's part of one test has its words.
    return ClaimSummary(
        claim=part,
        statement=STATEMENTS.get(part) or (own.pop() if len(own) == 1 else ""),
        verdict=verdict,
        known=known,
        rows=[row.id for row in deciding or rows],
        caveats=caveats,
    )


def _by_design(report: Report) -> list[str]:
    """A model that is built to pass says nothing for the paper by passing."""
    if not any(one.centred for one in report.training.values()):
        return []
    shown = "the run shows that the audit passes a true claim, and is no evidence for the paper"
    return [BY_DESIGN, *[shown] * (report.bundle.name == REFERENCE)]


def _left_open(report: Report, part: str, rows: list[Row], deciding: list[Row]) -> Iterator[str]:
    """Yields each reason why a claim cannot pass, though no figure missed it."""
    needs, met = report.needs.get(part, {}), [row for row in rows if row.meets_claim]
    if not deciding:
        yield "none of its tests was run"
        return
    if errors := sum(map(_could_not_measure, rows)):
        yield f"{errors} of its tests could not measure"
        return
    for row in deciding:
        is_needed = not needs or row.verdict in ("error", "fail", "inconclusive", "not-replicated")
        if row.meets_claim is None and is_needed:
            cause = _OPEN.get(row.verdict, row.verdict)
            yield f"{row.key}: {cause}"
    for one in report.omitted:
        if one.part == part and (one.core or not needs):
            yield "some of its tests were not selected"

    # Each checkpoint needs every essential test, and one of them needs them all on one slice.
    def subject(row: Row) -> object:
        ids = report.slices[row.slice].sha256 if row.slice in report.slices else row.slice
        return row.checkpoint, ids

    passed = {(row.claim, row.checkpoint) for row in met}
    absent = [name for name in needs if any((name, r.checkpoint) not in passed for r in deciding)]
    yield from (f"not shown: {needs[name]}" for name in absent)
    together = ({row.claim for row in met if subject(row) == subject(one)} for one in met)
    if needs and not absent and not any(names >= needs.keys() for names in together):
        yield "its essential tests did not pass on one slice"

    inputs = {(row.checkpoint, row.slice) for row in deciding}
    inputs |= {pair for model, ids in inputs for pair in ((model, None), (None, ids))}
    inputs.discard((None, None))
    for row in report.rows:
        is_broken = row.kind == "integrity" and row.verdict in ("fail", "error")
        if is_broken and not row.is_frozen_figure and (row.checkpoint, row.slice) in inputs:
            yield f"its inputs did not pass the check {row.key}"
