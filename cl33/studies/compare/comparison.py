"""`cl33 compare`'s result: each figure that some runs share, and whether it differs."""

from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import BaseModel

from cl33.catalogue import MEASURING
from cl33.errors import AuditError
from cl33.measure.intervals import BY_RATIO, MIN_ROWS, Difference, Finite, difference
from cl33.report.schema import Row
from cl33.studies.compare.runs import Run, form_groups

UNITS = ("perplexity", "ratio", "rate", "bits", "similarity")
# Each of these claims repeats another's figure, to hold it against a threshold.
SAME_FIGURE = {"bottleneck.floor": "bottleneck.ratio", "transcript.floor": "transcript.total_top1"}
# The figures that are followed through training, by their claim and `of`.
CURVES = {
    "perplexity": ("bottleneck.native_ppl", None),
    "ops_off_ratio": ("bottleneck.ratio", None),
    "mean_ablation_ratio": ("control.cut", "Bs_mean"),
}


class Member(BaseModel):
    name: str
    seed: int | None
    step: int | None


class Group(BaseModel):
    name: str
    runs: list[Member]


class Compared(BaseModel):
    """One figure of group `b`, less that of group `a`."""

    claim: str
    label: str
    of: str | None
    checkpoint: str | None
    slice: str | None
    unit: str
    a: str
    b: str
    a_value: Finite
    b_value: Finite
    difference: Finite
    interval: tuple[Finite, Finite] | None
    verdict: Literal["differs", "cannot tell"]


class StepFigures(BaseModel):
    """One checkpoint on the way of a training."""

    group: str
    run: str
    step: int
    figures: dict[str, Finite]  # By the keys of CURVES.


class RunComparison(BaseModel):
    format: Literal[1] = 1
    groups: list[Group]
    differences: list[Compared]
    steps: list[StepFigures]
    notes: list[str]


class _Key(NamedTuple):
    claim: str
    of: str | None
    checkpoint: str | None  # It counts only among several checkpoints of one bundle.
    ids: tuple[str, int]  # The slice's hash, and its number of rows.


def compare_runs(given: list[Run]) -> RunComparison:
    """Holds each group against the first."""
    groups = form_groups(given)
    (base, base_runs), *others = groups.items()
    differences, notes = [], []
    for name, runs in others:
        figures = [_figures(run) for run in (*base_runs, *runs)]
        shared = [key for key in figures[0] if all(key in one for one in figures)]
        notes += _unpaired([*base_runs, *runs], figures, shared)
        for key in shared:
            rows = [one[key] for one in figures]
            differences.append(
                _compared(key, base, rows[: len(base_runs)], name, rows[len(base_runs) :])
            )
        notes += _about_seeds(base, base_runs, name, runs)
    every_run = [run for runs in groups.values() for run in runs]
    if old := [run.name for run in every_run if not _has_sums(run)]:
        notes.append(f"{', '.join(old)}: has no sums by row, so no interval; audit it again")
    elif any(one.interval is None for one in differences):
        notes.append(f"a figure with no interval rests on too few rows; it takes {MIN_ROWS}")
    return RunComparison(
        groups=[Group(name=name, runs=list(map(_member, runs))) for name, runs in groups.items()],
        differences=differences,
        steps=[
            point for name, runs in groups.items() for run in runs for point in _points(name, run)
        ],
        notes=list(dict.fromkeys(notes)),
    )


def _member(run: Run) -> Member:
    return Member(name=run.name, seed=run.training.seed, step=run.training.step)


def _has_sums(run: Run) -> bool:
    return any(row.by_row for row in run.report.rows)


def _figures(run: Run) -> dict[_Key, Row]:
    """A figure that was measured on several devices counts once, on the first."""
    report, has_sums = run.report, _has_sums(run)
    rows = [
        row
        for row in report.rows
        if row.kind in MEASURING and row.unit in UNITS and row.measured is not None
        if row.checkpoint and row.slice in report.slices and row.verdict != "error"
        if row.by_row or (row.interval and not has_sums)
    ]
    several = len({row.checkpoint for row in rows}) > 1
    found: dict[_Key, Row] = {}
    for row in rows:
        ids, claim = report.slices[row.slice or ""], SAME_FIGURE.get(row.claim, row.claim)
        of = ", ".join(filter(None, (row.of, row.variant))) or None
        found.setdefault(
            _Key(claim, of, row.checkpoint if several else None, (ids.sha256, ids.rows)), row
        )
    return found


def _unpaired(runs: list[Run], figures: list[dict[_Key, Row]], shared: list[_Key]) -> list[str]:
    """Says which figures are on different slices. If no others are shared, that is an error."""
    but_for_ids = set.intersection(*({key[:3] for key in one} for one in figures))
    elsewhere = but_for_ids - {key[:3] for key in shared}
    names = ", ".join(run.name for run in runs)
    if not shared and not elsewhere:
        raise AuditError(f"{names}: share no measured figure")
    if not shared:
        raise different_slices(names)
    count = len(elsewhere)
    return [f"{names}: left out {count} that were measured on different slices"] * bool(count)


def different_slices(names: str) -> AuditError:
    cure = "to score their weights on one slice, give it with --slice"
    return AuditError(f"{names}: are on different slices, whose rows cannot be paired; {cure}")


def _compared(key: _Key, a: str, a_rows: list[Row], b: str, b_rows: list[Row]) -> Compared:
    first = a_rows[0]
    sums = [[row.by_row for row in rows if row.by_row] for rows in (a_rows, b_rows)]
    a_mean, b_mean = (fmean(row.measured or 0 for row in rows) for rows in (a_rows, b_rows))
    found = Difference(a_mean, b_mean, None)
    if all(row.by_row for row in a_rows + b_rows):
        try:
            found = difference(sums[0], sums[1], first.unit in BY_RATIO)
        except ValueError as error:  # NumPy cannot stack lists of unequal length.
            raise AuditError(f"{a}, {b}: {first.id} is not of the same rows in both") from error
    differs = found.interval is not None and not found.interval[0] <= 0 <= found.interval[1]
    return Compared(
        claim=key.claim,
        label=first.label,
        of=key.of,
        checkpoint=key.checkpoint,
        slice=first.slice,
        unit=first.unit,
        a=a,
        b=b,
        a_value=found.a,
        b_value=found.b,
        difference=found.b - found.a,
        interval=found.interval,
        verdict="differs" if differs else "cannot tell",
    )


def _about_seeds(a: str, a_runs: list[Run], b: str, b_runs: list[Run]) -> list[str]:
    lone = [name for name, runs in ((a, a_runs), (b, b_runs)) if len(runs) == 1]
    if len(lone) == 2:
        return [
            f"{b} against {a} is one seed against one. It compares these two models, and cannot"
            " speak for their designs"
        ]
    return [f"{name} has one seed, which is taken to vary as the other group's do" for name in lone]


def _points(group: str, run: Run) -> list[StepFigures]:
    points = []
    for one in [*run.earlier, run] if run.earlier else ():
        measured = {key[:2]: row.measured for key, row in reversed(_figures(one).items())}
        figures = {name: measured[key] for name, key in CURVES.items() if key in measured}
        step = one.training.step or 0
        points.append(StepFigures(group=group, run=run.name, step=step, figures=figures))  # type: ignore[arg-type]
    return points
