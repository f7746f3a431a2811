"""The commands that get, check and make bundles."""

from pathlib import Path
from typing import Annotated

import typer

from cl33 import paths
from cl33.bundle import download
from cl33.bundle.bundle import differences_from_pins, has_release_names
from cl33.bundle.files import write_text
from cl33.bundle.ledger import published_release
from cl33.bundle.tree import Tree
from cl33.cli.common import Adapter, Device, TrustCode, say, settings
from cl33.errors import AuditError


def _judge(tree: Tree) -> bool:
    differences = tree.differences()
    for difference in differences:
        say(f"{difference.kind}: {difference}")
    from_pins = differences_from_pins(tree)
    for line in from_pins:
        say(f"differs from our pins: {line}")
    if differences:
        say(f"{tree.folder}: {len(differences)} differences from its manifest")
    else:
        pinned = (
            "; this is the published release" if has_release_names(tree) and not from_pins else ""
        )
        say(f"{tree.folder}: all {len(tree.hashes)} files are intact{pinned}")
    return not differences


def verify(folder: Path) -> None:
    """Check a folder against its SHA256SUMS. Exits 0 if intact, else lists every difference."""
    raise typer.Exit(0 if _judge(Tree.of_folder(folder)) else 1)


def fetch(
    folder: Annotated[Path | None, typer.Argument(help="Also copy the files here.")] = None,
    revision: Annotated[str | None, typer.Option(help="Another than the pinned one.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Download cached files again.")] = False,
) -> None:
    """Download the published release (2.1 GB) into the Hub's shared cache, and verify it."""
    tree = download.fetch(published_release(), revision, force)
    intact = _judge(tree)
    # Another revision is copied as it is, since its faults may be what the user came to see.
    if folder and tree.folder and (intact or revision):
        download.copy_out(tree.folder, folder)
        say(f"copied to {folder}")
    raise typer.Exit(0 if intact else 1)


def train(
    recipe: Annotated[Path, typer.Argument(help="A recipe file, or a folder of .txt files.")],
    folder: Annotated[Path, typer.Argument(help="Where the bundle's files go.")],
    device: Device = "cpu",
    work: Annotated[Path | None, typer.Option(help="For downloads and resumable state.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Train over existing files.")] = False,
) -> None:
    """Train a model and its probe, and cut its slices. After a kill, run it again to carry on."""
    from cl33.train.pipeline import train as run

    run(recipe, folder, device, work, replace, say)
    say(f"next: cl33 freeze {folder}")


def controls(
    results: Annotated[Path, typer.Argument(help="The JSON file to write.")],
    recipe: Annotated[Path, typer.Option(help="Default: ours.")] = paths.CONTROLS_RECIPE,
    device: Device = "cpu",
    work: Annotated[Path | None, typer.Option(help="For downloads and resumable state.")] = None,
) -> None:
    """Train R0, R1, R2 and a plain transformer on equal budgets. After a kill, run it again."""
    from cl33.train.comparison import compare_designs

    if results.is_dir() or results.suffix != ".json":
        raise AuditError(f"{results}: name a JSON file for the results; a recipe goes in --recipe")
    found = compare_designs(recipe, device, work, say)
    write_text(results, found.model_dump_json(indent=1) + "\n")


def freeze(
    folder: Path,
    ckpt: Annotated[Path | None, typer.Option(help="The model, if there are several.")] = None,
    probe: Annotated[Path | None, typer.Option(help="The probe, if its name hides it.")] = None,
    heldout_text: Annotated[Path | None, typer.Option(help="Cut the slices from this.")] = None,
    context: Annotated[int | None, typer.Option(min=2, help="Their length.")] = None,
    probe_text: Annotated[Path | None, typer.Option(help="Train a probe on this text.")] = None,
    probe_steps: Annotated[int, typer.Option(min=1)] = 2000,
    device: Device = "cpu",
    trust_code: TrustCode = False,
    adapter: Adapter = None,
) -> None:
    """Write a folder's manifest, and its own figures as regression values. No threshold changes."""
    from cl33.bundle.freeze import freeze as run

    chosen = settings(trust_code, adapter)
    if heldout_text or probe_text:
        from cl33.train import existing

        subject = existing.open_model(folder, ckpt, device, chosen)
        if heldout_text:
            existing.add_slices(folder, heldout_text, context or subject.model.context)
        if probe_text:
            probe = existing.add_trained_probe(folder, subject, probe_text, probe_steps)
    for change in run(folder, chosen, device, ckpt, probe):
        say(change)
    flags = " --trust-code" * trust_code + (f" --adapter {adapter}" if adapter else "")
    say(f"next: cl33 audit --bundle {folder}{flags}")
