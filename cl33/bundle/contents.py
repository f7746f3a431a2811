"""Finds a folder's checkpoint, probe and slices where no ledger names them yet."""

from pathlib import Path

from cl33.bundle.checkpoints import ARCHITECTURE, read_checkpoint
from cl33.bundle.manifest import inside_name
from cl33.bundle.tree import Tree
from cl33.errors import AuditError


def _only(tree: Tree, names: list[str], what: str, flag: str) -> str | None:
    if len(names) > 1:
        raise AuditError(f"{tree.folder}: {', '.join(names)} could each be the {what}; {flag}")
    return next(iter(names), None)


def _named(tree: Tree, path: Path) -> str:
    """A path as typed, or a name in the folder."""
    assert tree.folder
    if path.exists() and path.absolute().parent.resolve().is_relative_to(tree.folder.resolve()):
        return (
            (path.absolute().parent.resolve() / path.name)
            .relative_to(tree.folder.resolve())
            .as_posix()
        )
    if not path.is_absolute() and ".." not in path.parts and inside_name(str(path)) in tree.hashes:
        return inside_name(str(path))
    raise AuditError(f"{path}: not a file inside {tree.folder}")


def find_weights(tree: Tree, checkpoint: Path | None, probe: Path | None) -> tuple[str, str | None]:
    """The model's file and the probe's. A probe is told by its name or by its config."""

    def is_probe(name: str) -> bool:
        config = read_checkpoint(tree.verified(name), name).config
        return "probe" in name.lower() or config.get(ARCHITECTURE) == "Probe"

    files = [name for name in tree.hashes if name.endswith((".pt", ".pth"))]
    probes = [_named(tree, probe)] if probe else list(filter(is_probe, files))
    models = [_named(tree, checkpoint)] if checkpoint else [n for n in files if n not in probes]
    model = _only(tree, models, "model", "name one with --ckpt")
    if model is None:
        raise AuditError(f"{tree.folder}: holds no .pt checkpoint")
    return model, _only(tree, [n for n in probes if n != model], "probe", "name one with --probe")


def slice_file(tree: Tree, suffix: str, what: str) -> str:
    names = [name for name in tree.hashes if name.endswith(suffix)]
    if not (name := _only(tree, names, what, "keep one, or write a ledger.toml that names it")):
        raise AuditError(f"{tree.folder}: holds no {suffix} slice; cut one with --heldout-text")
    return name
