"""`cl33 compare`, which says whether runs really differ."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from cl33.bundle.files import write_text
from cl33.bundle.outputs import check_outputs
from cl33.cli.common import (
    Adapter,
    AsJson,
    BatchRows,
    Device,
    HtmlFile,
    MarkdownFile,
    Resume,
    TrustCode,
    settings,
    show,
)


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(help="Bundles, checkpoints or reports. NAME=A,B makes a group of seeds."),
    ],
    slice_file: Annotated[
        Path | None, typer.Option("--slice", help="Score all weights on this .npy.")
    ] = None,
    claims: Annotated[
        list[Path] | None, typer.Option(help="A file or folder of your own claims and cuts.")
    ] = None,
    markdown: MarkdownFile = None,
    html: HtmlFile = None,
    device: Device = "cpu",
    as_json: AsJson = False,
    trust_code: TrustCode = False,
    adapter: Adapter = None,
    batch_rows: BatchRows = None,
    resume: Resume = None,
) -> None:
    """Give each shared figure's difference with its interval. The first run is the yardstick."""
    from cl33.audit.run import measure_figures, require_claims
    from cl33.report.document import to_markdown, to_page, to_terminal
    from cl33.studies.compare.comparison import compare_runs
    from cl33.studies.compare.contents import document
    from cl33.studies.compare.sources import Measuring, read_runs

    check_outputs([markdown, html])
    require_claims(claims or ())
    chosen = settings(trust_code, adapter, batch_rows, resume)
    figures_of = partial(measure_figures, device=device, folders=claims or ())
    found = compare_runs(read_runs(runs, Measuring(figures_of, chosen, slice_file)))
    if markdown:
        write_text(markdown, to_markdown(document(found)))
    if html:
        write_text(html, to_page(document(found)))
    show(found.model_dump(mode="json"), as_json, to_terminal(document(found)))
