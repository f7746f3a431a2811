"""Draws figures against the step of training."""

from functools import partial
from itertools import groupby

from matplotlib.axes import Axes

from cl33.report.notation import visible
from cl33.report.render.plots import LABEL_LENGTH, Plot, log_axis, svg
from cl33.studies.compare.comparison import StepFigures

LINE_STYLES = ("ko-", "C1s--", "C0^:", "C2D-.", "C4v-", "C5x--")


def training_plots(points: list[StepFigures], titles: dict[str, str]) -> list[Plot]:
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
        Plot("", title, "One line for each run.", svg(partial(draw, key), 9))
        for key, title in titles.items()
        if any(key in point.figures for point in points)
    ]
