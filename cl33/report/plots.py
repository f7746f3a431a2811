"""The page's plots, as inline SVG that reads in grey too. A plot with no data is left out."""

import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from cl33.errors import visible
from cl33.report.document import Plot
from cl33.report.schema import Report, Row
from cl33.report.wording import figure_text, subject_label

Axes = Any  # Matplotlib is imported only when a plot is drawn.
Placed = tuple[str, Plot] | None  # A plot, with the part in whose section it stands.

WIDTH = 4.4  # inches: at this size the labels can still be read on a phone
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "cl33",
    "text.parse_math": False,  # a source's name is text, even with a $ in it
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
LABEL_LENGTH = 24
DOSE = re.compile(r"Bs_times_([\d.]+)")


@dataclass
class Point:
    """One dot. `scale` turns a ratio into the axis's unit, and a control's dot is hollow."""

    label: str
    row: Row
    scale: float = 1.0
    is_claim: bool = True


def make_plots(report: Report) -> dict[str, list[Plot]]:
    """Plots the results of one device: the one on which Claim 1 was measured first."""
    measured = [row for row in report.rows if row.measured is not None]
    first = next((row for row in measured if row.claim.startswith("bottleneck.")), None)
    device = first.device if first else next((row.device for row in measured if row.checkpoint), "")
    rows = [row for row in measured if row.device == device or not row.checkpoint]
    # Claim 1 may be measured on several slices, and its controls belong to the first.
    beside = [
        row
        for row in rows
        if first and row.slice == first.slice and row.checkpoint in (None, first.checkpoint)
    ]
    plots = [_damage(beside), _dose(beside), _sources(rows), _grid(rows), _tape(rows)]
    plots += [_lens(rows, "lens.stream", "stream"), _lens(rows, "lens.distance", "tokens back")]
    by_part: dict[str, list[Plot]] = {}
    for part, plot in filter(None, plots):
        by_part.setdefault(part, []).append(plot)
    return by_part


def _of(rows: list[Row], *claims: str) -> list[Row]:
    return [row for row in rows if row.claim in claims]


def _damage(rows: list[Row]) -> Placed:
    native, off = _of(rows, "bottleneck.native_ppl"), _of(rows, "bottleneck.ops_off_ppl")
    if not (native and off):
        return None
    points = [Point("intact", native[0]), Point("Bs zeroed (ops-off)", off[0])]
    points += [
        Point(subject_label(row), row, native[0].measured or 1, False)
        for row in _of(rows, "control.cut")
        if row.of and not DOSE.fullmatch(row.of)
    ]
    for claim, label in (
        ("control.unigram", "token counts alone"),
        ("control.uniform", "blind guess"),
    ):
        points += [Point(label, row, 1, False) for row in _of(rows, claim)]

    def draw(axes: Axes) -> None:
        _dots(axes, points, "perplexity")
        log_axis(axes, "x")
        axes.set_xlabel("perplexity (log scale)")

    caption = (
        "Filled: the claim. Hollow: controls. Lines: 95 % intervals (of the ratio, for a cut)."
    )
    return (off[0].part, plot("Intact against damaged", caption, draw, len(points)))


def _dose(rows: list[Row]) -> Placed:
    doses = {
        float(found[1]): row
        for row in _of(rows, "control.cut")
        if (found := DOSE.fullmatch(row.of or ""))
    }
    if not doses:
        return None
    if ops_off := _of(rows, "bottleneck.ratio", "bottleneck.floor"):
        doses[0.0] = ops_off[0]
    curve = sorted({1.0: 1.0, **{scale: row.measured or 1 for scale, row in doses.items()}}.items())

    def draw(axes: Axes) -> None:
        axes.plot(*zip(*curve, strict=True), "o-", color="black", markersize=4)
        for scale, row in doses.items():
            if row.interval:
                axes.vlines(scale, *row.interval, color="0.45")
        log_axis(axes, "y")
        axes.invert_xaxis()
        axes.set(xlabel="Bs is multiplied by", ylabel="perplexity ratio (log scale)")

    caption = "A smooth rise means that nothing special happens at exactly zero."
    return (doses[max(doses)].part, plot("Turning Bs down", caption, draw, 8))


def _against_expected(title: str, rows: list[Row], axis: str) -> Placed:
    points = [Point(subject_label(row), row) for row in rows[:40]]

    def draw(axes: Axes) -> None:
        _dots(axes, points, rows[0].unit)
        for place, row in enumerate(point.row for point in points):
            if row.low is not None and row.high is not None:
                axes.plot([row.low, row.high], [place + 0.28] * 2, "-^", color="0.45", markersize=4)
        axes.set_xlabel(axis)

    caption = "Dots: measured, with 95 % intervals. Triangles: the expected figure."
    return (rows[0].part, plot(title, caption, draw, 1.3 * len(points))) if rows else None


def _sources(rows: list[Row]) -> Placed:
    return _against_expected("Top-1 by source", _of(rows, "transcript.top1"), "top-1")


def _grid(rows: list[Row]) -> Placed:
    cuts = _of(rows, "grid.cut")
    return _against_expected("The cost of each cut", cuts, "perplexity, cut over intact")


def _tape(rows: list[Row]) -> Placed:
    curves = [row for row in _of(rows, "tape.error") if row.curve]
    curves = [row for row in curves if row.checkpoint == curves[0].checkpoint][:2]

    def draw(axes: Axes) -> None:
        for row, style in zip(curves, ("-", "--"), strict=False):
            lengths, errors = zip(*row.curve or (), strict=True)
            shown = [max(error, 1e-17) for error in errors]  # a log scale has no zero
            axes.plot(lengths, shown, style, color="black", label=visible(row.of or ""))
        log_axis(axes, "x")
        axes.set(yscale="log", xlabel="steps forward and back (log scale)", ylabel="error")
        axes.yaxis.set_major_formatter("{x:.0e}")
        axes.yaxis.set_minor_formatter("")
        axes.legend(frameon=False, loc="lower right")

    caption = "The worst row and block. At an error of about 1, the start state is lost."
    return (curves[0].part, plot("Undoing the tape", caption, draw, 8)) if curves else None


def _lens(rows: list[Row], claim: str, by: str) -> Placed:
    rows = _of(rows, claim)
    points = [
        Point(subject_label(row), row) for row in rows if row.checkpoint == rows[0].checkpoint
    ]

    def draw(axes: Axes) -> None:
        _dots(axes, points, "rate")
        axes.set(xlabel="share of the sensitivity", xlim=(-0.05, 1.05))

    caption = "How much each part of the record moves the prediction. Lines: 95 % intervals."
    return (rows[0].part, plot(f"The lens, by {by}", caption, draw, len(points))) if rows else None


def _dots(axes: Axes, points: list[Point], unit: str) -> None:
    for place, point in enumerate(points):
        value = (point.row.measured or 0) * point.scale
        ends = [end * point.scale for end in point.row.interval or ()]
        axes.plot(ends, [place] * len(ends), color="black", linewidth=1)
        axes.plot(value, place, "o", color="black", mfc="black" if point.is_claim else "white")
        place_on_right = {"xy": (1.02, place), "xycoords": ("axes fraction", "data")}
        axes.annotate(figure_text(value, unit), va="center", **place_on_right)
    labels = [visible(point.label)[:LABEL_LENGTH] for point in points]
    axes.set_yticks(range(len(points)), labels)
    axes.set_ylim(len(points) - 0.4, -0.6)
    axes.grid(axis="y", color="0.9")
    axes.locator_params(axis="x", nbins=4)


def log_axis(axes: Axes, name: str) -> None:
    from matplotlib.ticker import EngFormatter

    axes.set(**{f"{name}scale": "log"})
    axis = axes.xaxis if name == "x" else axes.yaxis
    plain = EngFormatter(sep="")
    low, high = axis.get_view_interval()
    axis.set_major_formatter(plain)
    axis.set_minor_formatter(plain if high < 4 * low else "")


def plot(title: str, caption: str, draw: Callable[[Axes], None], lines: float) -> Plot:
    """`draw` will be run on a figure that is tall enough for so many lines of text."""
    return Plot(title, caption, partial(_svg, draw, 0.7 + 0.25 * lines))


def _svg(draw: Callable[[Axes], None], height: float) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, not matplotlib.
        figure, out = Figure((WIDTH, height)), io.StringIO()
        draw(axes := figure.add_subplot())
        left, right = (0.18, 0.97) if axes.get_ylabel() else (0.4, 0.82)
        figure.subplots_adjust(left, 0.5 / height, right, 1 - 0.1 / height)
        figure.savefig(
            out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return out.getvalue()[out.getvalue().index("<svg") :]
