"""The commands that get a bundle and check its files."""

from pathlib import Path
from typing import Annotated

import typer

from cl33.bundle import download
from cl33.bundle.ledger import published_release
from cl33.bundle.release import differences_from_pins, has_release_names
from cl33.bundle.tree import Tree
from cl33.cli.common import say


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
