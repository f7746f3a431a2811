"""The document of a comparison of runs."""

from collections import Counter
from functools import partial
from itertools import groupby

from cl33.errors import visible
from cl33.report.document import Block, Heading, Items, Paragraph, Plot, Table
from cl33.report.plots import LABEL_LENGTH, Axes, log_axis, plot
from cl33.report.schema import Row
from cl33.report.wording import counted, figure_text, label
from cl33.studies.compare.comparison import Compared, RunComparison, StepFigures

LINE_STYLES = ("ko-", "C1s--", "C0^:", "C2D-.", "C4v-", "C5x--")
CURVE_TITLES = {
    "perplexity": "perplexity",
    "ops_off_ratio": "ratio, Bs zeroed",
    "mean_ablation_ratio": "ratio, Bs at its mean",
}


def document(found: RunComparison) -> list[Block]:
    """One table for each group after the first, and one of the checkpoints on the way."""
    members = [
        f"{group.name}: "
        + ", ".join(
            f"{run.name}{f' (seed {run.seed})' * (run.seed is not None)}" for run in group.runs
        )
        for group in found.groups
        if [run.name for run in group.runs] != [group.name]
    ]
    blocks: list[Block] = [Heading("Comparison of runs", level=1), Items(members)]
    rows = list(map(_as_row, found.differences))
    for (a, b), some in groupby(found.differences, lambda one: (one.a, one.b)):
        columns = ("figure", a, b, "difference", "95 % interval", "verdict")
        blocks += [Heading(f"{b} against {a}"), Table(columns, [_cells(one, rows) for one in some])]
    if found.steps:
        lines = [
            (one.run, f"{one.step:,}", *(_curve_cell(one.figures, key) for key in CURVE_TITLES))
            for one in found.steps
        ]
        titles = ("run", "step", *CURVE_TITLES.values())
        blocks += [Heading("Through training"), *_plots(found.steps), Table(titles, lines)]
    verdicts = Counter(one.verdict for one in found.differences)
    conclusion = (
        f"{counted(verdicts.total(), 'figure')} compared: {verdicts['differs']} differ, and"
        f" for {verdicts['cannot tell']} we cannot tell. Between equally good models, about one"
        " figure in twenty differs by chance."
    )
    return [
        *blocks,
        Items([f"note: {note}" for note in found.notes]),
        Paragraph(conclusion, "strong"),
    ]


def _curve_cell(figures: dict[str, float], key: str) -> str:
    unit = "perplexity" if key == "perplexity" else "ratio"
    return figure_text(figures[key], unit) if key in figures else "-"


def _as_row(one: Compared) -> Row:
    fields = one.model_dump(include={"claim", "label", "of", "checkpoint", "slice"})
    return Row.model_validate({"id": one.claim, "verdict": "reported", **fields})


def _cells(one: Compared, among: list[Row]) -> tuple[str, ...]:
    def signed(value: float) -> str:
        return f"{value:+,.0f}" if abs(value) >= 100 else f"{value:+.3g}"

    return (
        label(_as_row(one), among),
        *(figure_text(value, one.unit) for value in (one.a_value, one.b_value)),
        signed(one.difference),
        " to ".join(map(signed, one.interval or ())) or "none",
        one.verdict,
    )


def _plots(points: list[StepFigures]) -> list[Plot]:
    """Draws each figure against the step. The runs of one group share a style of line."""
    groups = list(dict.fromkeys(point.group for point in points))

    def draw(key: str, axes: Axes) -> None:
        labelled = {}
        for (group, _), some in groupby(points, lambda point: (point.group, point.run)):
            curve = [(point.step, point.figures[key]) for point in some if key in point.figures]
            style = LINE_STYLES[groups.index(group) % len(LINE_STYLES)]
            if curve:
                (labelled[group],) = axes.plot(*zip(*curve, strict=True), style, markersize=4)
        log_axis(axes, "y")
        axes.set(xlabel="step", ylabel="log scale")
        axes.locator_params(axis="x", integer=True)
        labels = [visible(group)[-LABEL_LENGTH:] for group in labelled]
        axes.legend(labelled.values(), labels, frameon=False)

    return [
        plot(title, "One line for each run.", partial(draw, key), 9)
        for key, title in CURVE_TITLES.items()
        if any(key in point.figures for point in points)
    ]
