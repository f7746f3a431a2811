"""The options and the printing that several commands share."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cl33 import paths
from cl33.bundle.damage import WEIGHT_SUFFIXES
from cl33.bundle.folders import beside
from cl33.bundle.inputs import reading
from cl33.bundle.settings import Settings
from cl33.bundle.tree import File
from cl33.errors import AuditError, escaped, visible
from cl33.process import well_formed_device

if TYPE_CHECKING:
    from cl33.runtime.subject import Subject

Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.", callback=well_formed_device)]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run model code that does not match our pins.")
]
Adapter = Annotated[Path | None, typer.Option(help="Bind the model with this adapter file.")]
BatchRows = Annotated[int | None, typer.Option(min=1, help="Rows in a batch. Default: by device.")]
MarkdownFile = Annotated[
    Path | None, typer.Option("--claims-md", "--md", help="Write it as Markdown.")
]
HtmlFile = Annotated[
    Path | None, typer.Option("--claims-html", "--html", help="Write it as one page.")
]
TextColumn = Annotated[
    str | None, typer.Option(help="The column of a table that holds the text. Default: text.")
]
TokenizerName = Annotated[
    str | None, typer.Option(metavar="NAME|DIR", help="A Hub name, a folder or a tokenizer.json.")
]
Resume = Annotated[
    Path | None, typer.Option(help="Keep finished rows in this folder, and reuse them.")
]


def settings(
    trust_code: bool,
    adapter: Path | None,
    batch_rows: int | None = None,
    resume: Path | None = None,
) -> Settings:
    if adapter and not adapter.is_file():
        raise AuditError(f"{adapter}: no such file (--adapter)")
    adapter = adapter and reading(adapter)
    return Settings(
        trust_code, adapter and adapter.absolute(), batch_rows=batch_rows, resume=resume
    )


def open_subject(
    ckpt: Path | str | None,
    device: str,
    chosen: Settings,
    probe: Path | None = None,
    needs_probe: bool = False,
) -> "Subject":
    """Opens the reference, a checkpoint, or if `ckpt` is text and names no file, a Hub model."""
    if probe and not ckpt:
        raise AuditError(f"{probe}: name the probe's checkpoint with --ckpt")
    ckpt = paths.REFERENCE / "lm.pt" if ckpt is None else ckpt
    is_file = isinstance(ckpt, Path) or Path(ckpt).is_file() or ckpt.endswith(WEIGHT_SUFFIXES)
    source = File.loose(Path(ckpt)) if is_file else str(ckpt)
    probe_file = File.loose(probe or probe_beside(Path(ckpt))) if needs_probe else None
    from cl33.runtime.subject import Subject  # It imports torch, so the files are checked first.

    return Subject.open(source, probe_file, device, chosen)


def probe_beside(ckpt: Path) -> Path:
    found = beside(ckpt, "*probe*.pt") or beside(ckpt, "*probe*.safetensors")
    if len(found) != 1:
        raise AuditError(
            f"{ckpt}: {len(found) or 'no'} probes lie beside it; name one with --probe"
        )
    return found[0]


def say(line: str, error: bool = False) -> None:
    typer.echo(visible(escaped(line)), err=error)


def say_notes(subject: "Subject") -> None:
    for note in subject.weights.notes:
        say(note, error=True)


def show(results: dict[str, Any], as_json: bool, lines: list[str]) -> None:
    """Prints the results as JSON or as lines. A figure that is not finite is an error."""
    for name, value in results.items():
        for number in value.values() if isinstance(value, dict) else [value]:
            if isinstance(number, float) and not math.isfinite(number):
                raise AuditError(f"{results['model']}: {name} is {number}, which is not finite")
    if as_json:
        typer.echo(json.dumps(results, indent=1))
    else:
        for line in lines:
            say(line)
