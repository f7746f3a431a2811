"""The first ledger of a folder: our thresholds and controls, fitted to the files that it has."""

import re
from pathlib import Path
from typing import Any

import tomlkit

from cl33 import paths
from cl33.bundle.bundle import folder_name
from cl33.bundle.checkpoints import ARCHITECTURE, read_checkpoint
from cl33.bundle.files import read_text
from cl33.bundle.manifest import inside_name
from cl33.bundle.slices import read_slice
from cl33.bundle.tree import Tree
from cl33.errors import AuditError

TEMPLATE = paths.RECIPES / "ledger.toml"
# The slices that only a bundle with a probe needs.
PROBE_SLICES = ("heldout", "sample")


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


def new_ledger(tree: Tree, checkpoint: str) -> Any:
    assert tree.folder
    document: Any = tomlkit.parse(read_text(TEMPLATE))
    document["name"] = folder_name(tree.folder)
    document["checkpoints"]["lm"]["file"] = checkpoint
    document["slices"]["frozen"]["file"] = slice_file(tree, ".npy", "frozen slice")
    for key in [key for key, row in document["rows"].items() if _needs_probe(row)]:
        del document["rows"][key]
    if ARCHITECTURE in read_checkpoint(tree.verified(checkpoint), checkpoint).config:
        del document["rows"]["own_switch"]  # our own model has none
    for key in PROBE_SLICES:
        del document["slices"][key]
    return document


def _needs_probe(row: Any) -> bool:
    return row.get("slice") in PROBE_SLICES or row["claim"] == "integrity.probe"


def add_probe(document: Any, tree: Tree, checkpoint: str, probe: str) -> None:
    """Adds Claim 2 for the checkpoint that the ledger has under this key. No entry is replaced."""
    template: Any = tomlkit.parse(read_text(TEMPLATE))
    heldout = slice_file(tree, ".npz", "held-out slice")
    sources = read_slice(tree.verified(heldout), heldout).source_names
    document["checkpoints"][checkpoint]["probe"] = probe
    for key in PROBE_SLICES:
        document["slices"].setdefault(key, {**template["slices"][key].unwrap(), "file": heldout})
    for key, row in template["rows"].unwrap().items():
        if not _needs_probe(row):
            continue
        row |= {"checkpoint": checkpoint} if "checkpoint" in row else {}
        if row["claim"] not in ("transcript.top1", "transcript.stored_card"):
            document["rows"].setdefault(key, row)
        elif row["claim"] == "transcript.stored_card":
            document["rows"].setdefault(key, row | {"of": sources})
        else:
            for source in sources:
                document["rows"].setdefault(f"{key}-{source}", row | {"of": source})


def ledger_text(document: Any) -> str:
    """With a blank line before each table that was added."""
    return re.sub(r"(?m)^([^#\n].*)\n(?=\[[a-z]+\.)", r"\1\n\n", tomlkit.dumps(document))
