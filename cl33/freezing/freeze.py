"""Writes a bundle's manifest, and its own figures as regression values."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomlkit

from cl33.bundle.contents import find_weights
from cl33.bundle.files import parse_toml, read_text, write_text
from cl33.bundle.ledger import Entry, Ledger, read_ledger
from cl33.bundle.manifest import LEDGER, MANIFEST, files_to_list, format_manifest
from cl33.bundle.release import folder_name
from cl33.bundle.settings import Settings
from cl33.bundle.tree import Tree
from cl33.errors import AuditError, Unsupported
from cl33.freezing.template import add_probe, ledger_text, new_ledger
from cl33.measure.cuts import NATIVE
from cl33.runtime import sizes
from cl33.runtime.bundle import Bundle
from cl33.runtime.subject import Subject

OPS_OFF = "ops_off"


def _significant(value: float, digits: int) -> str:
    decimals = digits - 1 - math.floor(math.log10(value)) if 0 < value < math.inf else 0
    return f"{value:.{max(0, decimals)}f}"


# Claim → its figure as printed, from the subject and the entry's `of`.
FIGURES: dict[str, Callable[[Subject, str], str]] = {
    "integrity.checkpoint": lambda subject, of: str(sizes.CHECKPOINT[of](subject)),
    "integrity.probe": lambda subject, of: str(sizes.PROBE[of](subject)),
    "bottleneck.native_ppl": lambda subject, _: _significant(subject.score().perplexity, 4),
    "bottleneck.ops_off_ppl": lambda subject, _: _significant(subject.score(OPS_OFF).perplexity, 4),
    "bottleneck.ratio": lambda subject, _: _significant(subject.ratio(OPS_OFF), 4),
    "grid.cut": lambda subject, of: _significant(subject.ratio(of), 4),
    "transcript.top1": lambda subject, of: f"{subject.decode().of_source(of).top1:.3f}",
    "transcript.total_top1": lambda subject, _: f"{subject.decode().top1:.4f}",
    "transcript.total_top5": lambda subject, _: f"{subject.decode().top5:.4f}",
    "transcript.total_ce_bits": lambda subject, _: f"{subject.decode().ce_bits:.3f}",
}


def freeze(
    folder: Path,
    settings: Settings | None = None,
    device: str = "cpu",
    checkpoint: Path | None = None,
    probe: Path | None = None,
) -> list[str]:
    """Returns what changed. Only `printed` of an entry with basis "frozen" is ever rewritten.

    Nothing is written until every figure has been measured.
    """
    if not folder.is_dir():
        raise AuditError(f"{folder}: no such folder")
    tree, path = Tree.as_it_stands(folder, files_to_list(folder)), folder / LEDGER
    document = _document(tree, path, checkpoint, probe)
    ledger = parse_toml(tomlkit.dumps(document), Ledger, path)
    bundle = Bundle(folder_name(folder), tree, ledger, path, settings)
    frozen = {key: entry for key, entry in ledger.rows.items() if _is_regression_value(entry)}
    for entry in frozen.values():
        if entry.claim == "grid.cut" and entry.of:
            bundle.subject(entry.checkpoint, entry.slice, device).plan(NATIVE, OPS_OFF, entry.of)

    changes = []
    for key, entry in frozen.items():
        try:
            if key not in document["rows"]:
                raise Unsupported("its `of` is a list, which cannot hold one figure for each")
            printed = _measure(bundle, key, entry, device)
        except Unsupported as error:
            changes.append(f"{key}: left as it is: {error}")
            continue
        if printed != entry.printed:
            changes.append(
                f"{key}: {entry.printed} → {printed}" if path.exists() else f"{key}: {printed}"
            )
            document["rows"][key]["printed"] = printed
    text = ledger_text(document)
    parse_toml(text, Ledger, path)
    if not path.exists() or tomlkit.dumps(document) != read_text(path):
        write_text(path, text)
    write_text(folder / MANIFEST, format_manifest(tree.hashes))
    return changes


def _document(tree: Tree, path: Path, checkpoint: Path | None, probe: Path | None) -> Any:
    if not path.exists():
        model, found = find_weights(tree, checkpoint, probe)
        document = new_ledger(tree, model)
        if found:
            add_probe(document, tree, "lm", found)
        return document
    ledger = read_ledger(path)  # one that we cannot read is one that we must not write
    document = tomlkit.parse(read_text(path))
    if probe and ledger.checkpoints:
        key, entry = next(iter(ledger.checkpoints.items()))
        found = find_weights(tree, Path(entry.file), probe)[1]
        if found and entry.probe is None:
            add_probe(document, tree, key, found)
    return document


def _is_regression_value(entry: Entry) -> bool:
    is_threshold = entry.printed is None and entry.bounds is not None
    return entry.basis == "frozen" and not is_threshold


def _measure(bundle: Bundle, key: str, entry: Entry, device: str) -> str:
    try:
        if entry.claim == "integrity.slice":
            return str(sizes.SLICE[entry.of or ""](bundle.slice(entry.slice or "")))
        if entry.claim not in FIGURES:
            raise Unsupported(f"freezing does not know the claim {entry.claim}")
        subject = bundle.subject(entry.checkpoint, entry.slice, device)
        printed = FIGURES[entry.claim](subject, entry.of or "")
    except KeyError as error:
        raise AuditError(f"{bundle.ledger_path}: rows.{key}: unknown `of`, {error}") from error
    if not math.isfinite(float(printed)):
        raise AuditError(
            f"{bundle.ledger_path}: rows.{key}: measured {printed}; nothing was frozen"
        )
    return printed
