"""The first ledger of a folder: our thresholds and controls, fitted to the files that it has."""

import re
from typing import Any

import tomlkit

from cl33 import paths
from cl33.bundle.contents import slice_file
from cl33.bundle.files import read_text
from cl33.bundle.release import folder_name
from cl33.bundle.slices import read_slice
from cl33.bundle.tree import File, Tree
from cl33.catalogue import STUDIES, claim_or_default
from cl33.models.config import MEMORY_CUTS

TEMPLATE = paths.RECIPES / "ledger.toml"
# The slices that only a bundle with a probe needs.
PROBE_SLICES = ("heldout", "sample")
PROBE_SHAPE = "integrity.probe"
# In the template, this `of` stands for each source of the held-out slice.
EACH_SOURCE = "each source"


def new_ledger(tree: Tree, checkpoint: str, with_studies: bool) -> Any:
    # These import torch, which a refusal of the folder does not need.
    from cl33.bundle.checkpoints import ARCHITECTURE, read_model
    from cl33.foreign.witness.code import code_files

    assert tree.folder
    document: Any = tomlkit.parse(read_text(TEMPLATE))
    document["name"] = folder_name(tree.folder)
    document["checkpoints"]["lm"]["file"] = checkpoint
    document["slices"]["frozen"]["file"] = slice_file(tree, ".npy", "frozen slice")
    for key in [key for key, row in document["rows"].items() if _needs_probe(row)]:
        del document["rows"][key]
    stored = read_model(File(tree, checkpoint))
    if ARCHITECTURE in stored.config or not code_files(tree):
        del document["rows"]["own_switch"]  # Our own model has no ops-off switch.
    for key, setting in MEMORY_CUTS.items():
        if not (ARCHITECTURE in stored.config and stored.config.get(setting)):
            del document["rows"][key]
    if stored.known_step is None:
        del document["rows"]["lm-step"]
    for key in PROBE_SLICES:
        del document["slices"][key]
    for key, row in list(document["rows"].items()):
        if not with_studies and claim_or_default(row["claim"]).kind in STUDIES:
            del document["rows"][key]
    return document


def revision_ledger(tree: Tree) -> Any:
    """Copies the published ledger for a revision of that release, without our pins of its files."""
    assert tree.folder
    document: Any = tomlkit.parse(read_text(paths.PUBLISHED_LEDGER))
    document["name"] = folder_name(tree.folder)
    del document["release"]
    return document


def _needs_probe(row: Any) -> bool:
    return row.get("slice") in PROBE_SLICES or row["claim"] == PROBE_SHAPE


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
        if row.get("of") != EACH_SOURCE:
            document["rows"].setdefault(key, row)
        elif row.get("basis") != "frozen":
            document["rows"].setdefault(key, row | {"of": sources})
        else:  # Each frozen figure needs an entry of its own.
            for source in sources:
                document["rows"].setdefault(f"{key}-{source}", row | {"of": source})


def ledger_text(document: Any) -> str:
    """Puts a blank line before each table that was added."""
    return re.sub(r"(?m)^([^#\n].*)\n(?=\[[a-z]+\.)", r"\1\n\n", tomlkit.dumps(document))
