"""One verdict for each claim, derived from a report's results. docs/ci.md states the rule."""

import math
from functools import cache

from cl33 import paths
from cl33.bundle.ledger import read_ledger
from cl33.catalogue import ABLATION, CLAIM_1, CLAIM_2, GRID, Claim, built_in_claims, claim_named
from cl33.report.schema import ClaimSummary, ClaimVerdict, Report, Row

HEADLINES = (CLAIM_1, CLAIM_2)
STATEMENTS = {
    CLAIM_1: "The operators are the model's only path to its output",
    CLAIM_2: "A probe reads the text back from the operators",
    GRID: "The scan and the attention add little",
    "§5": "The scan is a tape that can be run backwards",
    "§7": "The operators give away more than the prefix predicts",
    "§9": "Context reaches the output through the operators of earlier positions",
    "Table 1b": "Bits per byte are on a par with a plain transformer's",
    ABLATION: "Cutting each part costs what the ledger states",
}
# These count neither for a claim nor against it.
OPEN = ("inconclusive", "unmeasured")
# Results of the other kinds inform a reader, but never decide a claim.
_CLAIMING_KINDS = ("measurement", "experiment")


def summarise(report: Report) -> list[ClaimSummary]:
    """Claim 1 and Claim 2 are always listed. Any other part is listed if it has a result."""
    parts: dict[str, list[Row]] = {part: [] for part in STATEMENTS}
    for row in report.rows:
        if row.kind in _CLAIMING_KINDS:
            parts.setdefault(part_of(row), []).append(row)
    return [
        _summary(report, part, rows) for part, rows in parts.items() if rows or part in HEADLINES
    ]


def strict_problems(report: Report) -> list[str]:
    """What `--strict` fails on, beyond what fails every run."""
    problems = [
        f"--strict: {', '.join(ids)} {'is' if len(ids) == 1 else 'are'} {verdict}"
        for verdict in ("not-replicated", "inconclusive")
        if (ids := [row.id for row in report.rows if row.verdict == verdict])
    ]
    return problems + [
        f"--strict: {one.claim} is not settled"
        for one in summarise(report)
        if one.verdict == "not settled"
    ]


def part_of(row: Row) -> str:
    """Older reports store no part. A user's claim that names no part is a part of its own."""
    declared = claim_named(row.claim)
    return row.part or (declared and declared.part) or row.claim


def decides_a_claim(row: Row) -> bool:
    return row.kind in _CLAIMING_KINDS and bool(row.expected) and not is_own_figure(row)


def is_miss(row: Row) -> bool:
    """A NaN fails its run, but it is no figure, and so no evidence against a claim."""
    return row.verdict in ("fail", "not-replicated") and row.measured is not None


def is_own_figure(row: Row) -> bool:
    """Whether the result compares a model with its own frozen figure, which proves no claim."""
    return row.basis == "frozen" and not is_threshold(row)


def is_threshold(row: Row) -> bool:
    return row.expected.startswith(("≥", "≤"))


def is_selection(report: Report) -> bool:
    """Whether some ledger entry ran on no device. A skipped CUDA twin does not count."""
    ran = {entry_key(row) for row in report.rows}
    return any(name.rpartition("-")[0] not in ran for name in report.left_out)


def entry_key(row: Row) -> str:
    return row.id.removesuffix(f"-{row.device}")


def question_of(row: Row) -> str:
    """The essential question that the result answers, if it answers one."""
    declared = claim_named(row.claim)
    if not declared or is_own_figure(row):
        return ""
    # With no limit of ours, a result that cannot fail owes that to a range that holds every value.
    return "" if row.cannot_fail and declared.limit is None else declared.essential


def _summary(report: Report, part: str, rows: list[Row]) -> ClaimSummary:
    deciding = list(filter(decides_a_claim, rows))
    verdict, caveats = _verdict(report, part, deciding)
    if report.preview:
        verdict, caveats = "not settled", ["a preview on a sample of the rows"]
    if part in HEADLINES and not report.bundle.has_operators and not any(map(is_miss, deciding)):
        verdict, caveats = "unmeasured", ["a plain model has no operators"]
    if verdict == "reported" and all(row.measured is None for row in rows):
        verdict = "unmeasured"
    is_unjudged = report.preview or verdict in ("reported", "unmeasured")
    return ClaimSummary(
        claim=part,
        statement=STATEMENTS.get(part) or rows[0].statement.rstrip("."),
        verdict=verdict,
        rows=[row.id for row in (rows if is_unjudged else deciding)],
        caveats=caveats,
    )


def _verdict(report: Report, part: str, deciding: list[Row]) -> tuple[ClaimVerdict, list[str]]:
    declared = built_in_claims().values()
    questions = [
        *dict.fromkeys(one.essential for one in declared if one.essential and one.part == part)
    ]
    if not deciding:
        return ("not settled", ["this run judged none of it"]) if questions else ("reported", [])
    missed = list(filter(is_miss, deciding))
    if any(_refutes(row) for row in missed):
        return "does not hold", []
    if gaps := _gaps(report, part, deciding, questions):
        return "not settled", gaps

    passed = [row for row in deciding if row.verdict == "pass" and not row.cannot_fail]
    if missed:
        return "partly holds" if passed else "does not hold", _lowered(passed)
    unanswered = [
        f"{verdict}: {count} of its {len(deciding)} results"
        for verdict in OPEN
        if (count := sum(row.verdict == verdict for row in deciding))
    ]
    if left_out := sum(one.part == part for one in report.omitted):
        unanswered.append(f"{left_out} of its entries not selected")
    if not passed:
        return "not settled", unanswered or ["none of its checks could have failed"]
    met = [row for row in deciding if row.verdict == "pass" or row.cannot_fail]
    if unanswered and not (questions and _answered_together(report, met, questions)):
        return "not settled", unanswered
    return "holds", _lowered(passed) + unanswered


def _refutes(miss: Row) -> bool:
    if (declared := claim_named(miss.claim)) and declared.decisive:
        return True
    # A printed figure can answer a decisive question too, but its last digit refutes nothing.
    is_decisive = any(claim.decisive for claim in _answering(question_of(miss)))
    return is_decisive and (miss.measured or 0) < _our_floor(miss)


def _gaps(report: Report, part: str, deciding: list[Row], questions: list[str]) -> list[str]:
    """Why the results cannot settle the part, whatever they show."""
    gaps = []
    if errors := sum(row.verdict in ("error", "fail") and not is_miss(row) for row in deciding):
        gaps.append(f"{errors} of its {len(deciding)} results could not be measured")
    checkpoints = list(dict.fromkeys(row.checkpoint for row in deciding if row.checkpoint))
    for checkpoint in checkpoints or [""]:
        tried = [
            question_of(row)
            for row in deciding
            if row.checkpoint == checkpoint and row.verdict != "unmeasured"
        ]
        if absent := [question for question in questions if question not in tried]:
            where = f" on {checkpoint}" if len(checkpoints) > 1 else ""
            gaps.append(f"not tested{where}: {', or '.join(absent)}")
    if questions and not gaps and not _answered_together(report, deciding, questions):
        gaps.append("its essential checks were not made on the same slice")
    if not gaps and (core := [one.key for one in report.omitted if one.part == part and one.core]):
        gaps.append(f"{len(core)} of its core entries not selected, such as {core[0]}")
    for check in report.rows:
        if any(_undermines(check, one) for one in deciding):
            if check.verdict == "fail":
                return [*gaps, f"its inputs failed a check: {check.id}"]
            gaps = gaps or [f"its inputs could not be checked: {check.id}"]
    return gaps


def _undermines(check: Row, result: Row) -> bool:
    """Whether an integrity check that did not pass is about a result's checkpoint or slice."""
    if check.kind != "integrity" or check.verdict not in ("fail", "error") or is_own_figure(check):
        return False
    about = {(result.checkpoint, result.slice), (result.checkpoint, None), (None, result.slice)}
    return (check.checkpoint, check.slice) in about - {(None, None)}


def _answered_together(report: Report, rows: list[Row], questions: list[str]) -> bool:
    """Whether the results answer every question about one checkpoint and one slice.

    Slices are compared by hash. A check that scores no cut, such as causality, may use any slice.
    """

    def ids_of(row: Row) -> str | None:
        return report.slices[row.slice].sha256 if row.slice in report.slices else row.slice

    def counts_beside(row: Row, other: Row) -> bool:
        scores = (declared := claim_named(row.claim)) and declared.cuts
        return row.checkpoint == other.checkpoint and (not scores or ids_of(row) == ids_of(other))

    essential = list(filter(question_of, rows))
    return any(
        {question_of(row) for row in essential if counts_beside(row, other)} >= set(questions)
        for other in essential
    )


def _lowered(passed: list[Row]) -> list[str]:
    """A ledger may lower a floor. If only that made a result pass, the verdict says so."""
    for row in passed:
        if (row.measured or 0) < (ours := _our_floor(row)):
            stated, sign = row.expected.removeprefix("≥ "), "×" * (row.unit == "ratio")
            return [f"only at a lowered threshold: {stated}, where ours is {ours:g}{sign}"]
    return []


def _answering(question: str) -> list[Claim]:
    return [
        claim for claim in built_in_claims().values() if question and claim.essential == question
    ]


def _our_floor(row: Row) -> float:
    """Our threshold for the question that the result answers, or minus infinity."""
    floors = (_new_ledgers_floors().get(claim.name) for claim in _answering(question_of(row)))
    return max(filter(None, floors), default=-math.inf)


@cache
def _new_ledgers_floors() -> dict[str, float | None]:
    entries = read_ledger(paths.RECIPES / "ledger.toml").rows.values()
    return {entry.claim: entry.at_least for entry in entries}
