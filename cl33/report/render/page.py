"""One self-contained page for a reviewer to attach: the summary, then a section for each claim."""

from dataclasses import dataclass
from pathlib import Path

import jinja2

from cl33.catalogue import CLAIM_1, CLAIM_2, GRID, MEASURING
from cl33.report.render import controls, results, words
from cl33.report.render.findings import claim_blocks
from cl33.report.render.plots import Plot, make_plots
from cl33.report.schema import ClaimSummary, Passage, Report, Row

# What a reader who has never seen the paper needs in order to read each section.
INTRODUCTIONS = {
    CLAIM_1: "The model's transformer may emit nothing but operators, in three streams: Bs, Bq and"
    " Bk. If they are the only path, zeroing Bs should wreck the model, and a text that is given"
    " another text's operators should give that other text's output. Perplexity is how unsure the"
    " model is of the next token, so lower is better.",
    CLAIM_2: "A small network, the probe, sees the operators of one position and names the token"
    " that stood there. Top-1 is the share of positions at which it is right.",
    GRID: "The operators stay intact, and one later part of the model is cut. A perplexity ratio"
    " near 1 means that the model does not lean on that part.",
}
_OUR_PROTOCOL = "The release has no evaluation of this, so the protocol is ours."


@dataclass
class Section:
    """One claim's share of the page."""

    summary: ClaimSummary
    introduction: str
    plots: list[Plot]
    figures: list[Row]
    controls: list[Row]


def templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )


def render_page(report: Report) -> str:
    plots = make_plots(report)
    sections = [_section(report, summary, plots) for summary in report.summary]
    sections = [one for one in sections if one.figures or one.controls]
    placed = {row.id for one in sections for row in one.figures + one.controls}
    rest = report.model_copy(update={"rows": [row for row in report.rows if row.id not in placed]})
    return (
        templates()
        .get_template("page.html.jinja")
        .render(
            report=report,
            sections=sections,
            other_results=words.sections(rest),
            blocks=claim_blocks(report),
            tokens=_tokens(report.passage) if report.passage else [],
            passage_part=CLAIM_2,
            words=words,
            results=results,
            controls=controls,
        )
    )


def _section(report: Report, summary: ClaimSummary, plots: list[Plot]) -> Section:
    rows = [row for row in report.rows if row.kind in MEASURING and row.part == summary.claim]
    is_experiment = any(row.kind == "experiment" for row in rows)
    return Section(
        summary,
        INTRODUCTIONS.get(summary.claim, _OUR_PROTOCOL if is_experiment else ""),
        [plot for plot in plots if plot.part == summary.claim],
        figures=[row for row in rows if row.kind != "control"],
        controls=[row for row in rows if row.kind == "control"],
    )


def _tokens(passage: Passage) -> list[tuple[str, str | None]]:
    """Pairs each token with what the probe read in its place, or with None if it was right."""

    def spelt(token: int) -> str:
        return passage.spellings.get(token, f" {token}")

    pairs = zip(passage.ids, passage.predictions, strict=False)
    return [(spelt(token), None if guess == token else spelt(guess)) for token, guess in pairs]
