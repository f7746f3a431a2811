"""Shows a comparison of runs in the terminal, as Markdown, and as a page with plots."""

from collections import Counter
from itertools import groupby
from typing import NamedTuple

from cl33.report.notation import figure_text, visible
from cl33.report.render import markdown, results, words
from cl33.report.render.terminal import aligned
from cl33.report.schema import Row
from cl33.studies.compare.comparison import Compared, Group, RunComparison

TITLE = "Comparison of runs"
CURVE_TITLES = {
    "perplexity": "perplexity",
    "ops_off_ratio": "ratio, Bs zeroed",
    "mean_ablation_ratio": "ratio, Bs at its mean",
}


class Table(NamedTuple):
    heading: str
    columns: tuple[str, ...]
    lines: list[tuple[str, ...]]


def tables(found: RunComparison) -> list[Table]:
    """One table for each group after the first, and one of the checkpoints on the way."""
    rows = list(map(_as_row, found.differences))
    made = [
        Table(
            f"{b} against {a}",
            ("figure", a, b, "difference", "95 % interval", "verdict"),
            [_cells(one, rows) for one in some],
        )
        for (a, b), some in groupby(found.differences, lambda one: (one.a, one.b))
    ]
    lines = [
        (point.run, f"{point.step:,}", *(_curve_cell(point.figures, key) for key in CURVE_TITLES))
        for point in found.steps
    ]
    columns = ("run", "step", *CURVE_TITLES.values())
    return made + [Table("Through training", columns, lines)] * bool(lines)


def _curve_cell(figures: dict[str, float], key: str) -> str:
    unit = "perplexity" if key == "perplexity" else "ratio"
    return figure_text(figures[key], unit) if key in figures else "-"


def _as_row(one: Compared) -> Row:
    fields = one.model_dump(include={"claim", "label", "of", "checkpoint", "slice"})
    return Row.model_validate({"id": one.claim, "verdict": "reported", **fields})


def _cells(one: Compared, among: list[Row]) -> tuple[str, ...]:
    def signed(value: float) -> str:
        return f"{value:+,.0f}" if abs(value) >= 100 else f"{value:+.3g}"

    row = _as_row(one)
    place = results.where(row, among)
    return (
        results.label(row) + (f" ({place})" if place else ""),
        *(figure_text(value, one.unit) for value in (one.a_value, one.b_value)),
        signed(one.difference),
        " to ".join(map(signed, one.interval or ())) or "none",
        one.verdict,
    )


def group_sentences(found: RunComparison) -> list[str]:
    def members(group: Group) -> str:
        return ", ".join(
            run.name + ("" if run.seed is None else f" (seed {run.seed})") for run in group.runs
        )

    return [
        f"{group.name}: {members(group)}"
        for group in found.groups
        if [run.name for run in group.runs] != [group.name]
    ]


def conclusion(found: RunComparison) -> str:
    verdicts = Counter(one.verdict for one in found.differences)
    return (
        f"{words.counted(verdicts.total(), 'figure')} compared: {verdicts['differs']} differ, and"
        f" for {verdicts['cannot tell']} we cannot tell. Between equally good models, about one"
        " figure in twenty differs by chance."
    )


def terminal_lines(found: RunComparison) -> list[str]:
    blocks = [group_sentences(found)]
    blocks += [[one.heading, *aligned([one.columns, *one.lines])] for one in tables(found)]
    blocks += [[*(f"note: {note}" for note in found.notes), conclusion(found)]]
    return [visible(line) for block in blocks if block for line in ("", *block)][1:]


def render_markdown(found: RunComparison) -> str:
    lines = [f"## {TITLE}", "", conclusion(found), ""]
    lines += markdown.bullets(group_sentences(found) + found.notes)
    for one in tables(found):
        lines += ["", f"### {markdown.escaped(one.heading)}", ""]
        lines += markdown.table(one.columns, one.lines)
    return "\n".join(lines) + "\n"


def render_page(found: RunComparison) -> str:
    from cl33.report.render.page import templates
    from cl33.studies.compare.plots import training_plots

    return (
        templates()
        .get_template("comparison.html.jinja")
        .render(
            title=TITLE,
            conclusion=conclusion(found),
            notes=group_sentences(found) + found.notes,
            tables=tables(found),
            plots=training_plots(found.steps, CURVE_TITLES),
        )
    )
