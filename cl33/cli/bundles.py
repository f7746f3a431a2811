"""The commands that download a bundle, list its files and check them."""

from pathlib import Path
from typing import Annotated

import typer

from cl33.bundle import download
from cl33.bundle.ledger import published_release
from cl33.bundle.manifest import MANIFEST, read_manifest, write_manifest
from cl33.bundle.release import differences_from_pins, has_release_names
from cl33.bundle.tree import Tree
from cl33.cli.common import say
from cl33.errors import AuditError
from cl33.report import wording


def _print_verdict(tree: Tree) -> bool:
    differences = tree.differences()
    for difference in differences:
        say(f"{difference.kind}: {difference}")
    from_pins = differences_from_pins(tree)
    if from_pins:
        say(wording.differences_from_pins(from_pins, verbose=True))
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
    raise typer.Exit(0 if _print_verdict(Tree.of_folder(folder)) else 1)


def manifest(folder: Path) -> None:
    """Rewrite a folder's SHA256SUMS and nothing else, and print what changed."""
    path, hashes = folder / MANIFEST, Tree.as_it_stands(folder).hashes
    if not hashes:
        raise AuditError(f"{folder}: holds no file to list")
    listed: dict[str, str] = {}
    if path.exists():
        try:
            listed = read_manifest(path)
        except AuditError as error:
            say(f"replacing a manifest that cannot be read: {error}")
    if listed == hashes:
        say(f"{path}: unchanged; it lists all {len(hashes)} files as they are")
        return
    write_manifest(folder, hashes)
    for name in sorted(listed | hashes):
        if name not in listed:
            say(f"added: {name}")
        elif name not in hashes:
            say(f"removed: {name}")
        elif listed[name] != hashes[name]:
            say(f"changed: {name} (sha256 {listed[name][:12]}... is now {hashes[name][:12]}...)")
    say(f"{path}: written; it lists {len(hashes)} files")


def fetch(
    folder: Annotated[Path | None, typer.Argument(help="Also copy the files here.")] = None,
    revision: Annotated[str | None, typer.Option(help="Default: the pinned one.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Download cached files again.")] = False,
) -> None:
    """Download the published release (2.1 GB) into the Hub's shared cache, and verify it."""
    tree = download.fetch(published_release(), revision, force)
    intact = _print_verdict(tree)
    # Another revision is copied as it is, since its faults may be what the user came to see.
    if folder and tree.folder and (intact or revision):
        download.copy_out(tree.folder, folder)
        say(f"copied to {folder}")
    raise typer.Exit(0 if intact else 1)
