"""Finds a folder's checkpoint, probe and slices, before a ledger names them."""

import re
from contextlib import suppress
from pathlib import Path

from cl33.bundle.folders import is_hidden
from cl33.bundle.manifest import inside_name
from cl33.bundle.tree import STEPS, Tree
from cl33.errors import AuditError

# The Trainer of `transformers`, and `accelerate`, save these beside the weights.
_TRAINER_STATE = re.compile(r"(.*/)?(optimizer|scheduler|scaler|rng_state)([_-]\d+)*\.\w+")


def _preferred(names: list[str]) -> list[str]:
    """Prefers .pt files, because another format beside one is usually an export of it."""
    return [name for name in names if name.endswith((".pt", ".pth"))] or names


def _visible(tree: Tree, *suffixes: str) -> list[str]:
    return [name for name in tree.hashes if name.endswith(suffixes) and not is_hidden(name)]


def _only(tree: Tree, names: list[str], what: str, cure: str) -> str | None:
    if len(names) > 1:
        raise AuditError(f"{tree.folder}: {', '.join(names)} could each be the {what}; {cure}")
    return next(iter(names), None)


def _named(tree: Tree, path: Path) -> str:
    """Returns the tree's name for a path, relative to the current folder or to the tree's."""
    assert tree.folder
    # The file itself is not resolved, because in a Hub snapshot it links to outside the folder.
    folder, located = tree.folder.resolve(), path.absolute().parent.resolve() / path.name
    if path.exists() and located.is_relative_to(folder):
        return located.relative_to(folder).as_posix()
    if not path.is_absolute() and ".." not in path.parts and inside_name(str(path)) in tree.hashes:
        return inside_name(str(path))
    raise AuditError(f"{path}: not a file inside {tree.folder}")


def find_weights(tree: Tree, checkpoint: Path | None, probe: Path | None) -> tuple[str, str | None]:
    """Returns the model's file and the probe's. A probe is recognised by its name or its config."""

    def is_probe(name: str) -> bool:
        from cl33.bundle.checkpoints import ARCHITECTURE, read_checkpoint  # It imports torch.

        with suppress(AuditError):  # If it is chosen as the model, loading it gives the cause.
            if read_checkpoint(tree.verified(name), name).config.get(ARCHITECTURE) == "Probe":
                return True
        return "probe" in name.lower()

    files = _visible(tree, ".pt", ".pth", ".ckpt", ".safetensors")
    files = [name for name in files if not _TRAINER_STATE.fullmatch(name)]
    files = [name for name in files if not name.startswith(f"{STEPS}/")] or files
    probes = [_named(tree, probe)] if probe else list(filter(is_probe, _preferred(files)))
    probes = probes or [name for name in files if "probe" in name.lower()]
    others = _preferred([name for name in files if name not in probes])
    models = [_named(tree, checkpoint)] if checkpoint else others
    model = _only(tree, models, "model", "name one with --ckpt")
    if model is None:
        raise AuditError(f"{tree.folder}: holds no .pt, .ckpt or .safetensors checkpoint")
    return model, _only(tree, [n for n in probes if n != model], "probe", "name one with --probe")


def slice_file(tree: Tree, suffix: str, what: str) -> str:
    names = _visible(tree, suffix)
    if not (name := _only(tree, names, what, "keep one, or write a ledger.toml that names it")):
        raise AuditError(f"{tree.folder}: holds no {suffix} slice; cut one with --heldout-text")
    return name
