"""One self-contained page, for a reviewer to attach."""

import warnings
from pathlib import Path

import jinja2

from cl33.report.render import controls, words
from cl33.report.render.plots import make_plots
from cl33.report.schema import Passage, Report

NOT_MEASURED = ("unmeasured", "error")


def _tokens(passage: Passage) -> list[tuple[str, str | None]]:
    """Each token, and what the probe read in its place if it missed."""

    def spelt(token: int) -> str:
        return passage.spellings.get(token, f" {token}")

    pairs = zip(passage.ids, passage.predictions, strict=False)
    return [(spelt(token), None if guess == token else spelt(guess)) for token, guess in pairs]


def render_page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, not matplotlib
        plots = make_plots(report)
    measured = report.model_copy(
        update={"rows": [row for row in report.rows if row.verdict not in NOT_MEASURED]}
    )
    rest = report.model_copy(
        update={"rows": [row for row in report.rows if row.verdict in NOT_MEASURED]}
    )
    return environment.get_template("page.html.jinja").render(
        report=report,
        words=words,
        controls=controls,
        plots=plots,
        tokens=_tokens(report.passage) if report.passage else [],
        findings=words.explanations(measured),
        not_measured=words.explanations(rest),
    )
