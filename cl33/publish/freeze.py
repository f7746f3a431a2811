"""Writes a bundle's manifest, and its own figures as regression values.

The figures come from the claims' tests, through the same assertions that will compare them.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from cl33.audit.cases import Case
from cl33.audit.embedded import require_claims, run_entries
from cl33.bundle.contents import find_weights
from cl33.bundle.files import parse_toml, read_text, write_text
from cl33.bundle.ledger import Ledger, read_ledger
from cl33.bundle.manifest import LEDGER, files_to_list, write_manifest
from cl33.bundle.release import folder_name
from cl33.bundle.settings import Settings
from cl33.bundle.tree import Tree
from cl33.errors import AuditError, UnmetAssumption, Unsupported, first_line
from cl33.publish.template import add_probe, ledger_text, new_ledger
from cl33.report.schema import Row
from cl33.runtime.bundle import Bundle

# The decimals of a frozen figure, by its unit. Any other figure gets four significant digits.
DECIMALS = {"count": 0, "length": 0, "rate": 4, "bits": 3, "similarity": 3}
SIGNIFICANT_DIGITS = 4


def freeze(
    folder: Path,
    settings: Settings | None = None,
    device: str = "cpu",
    checkpoint: Path | None = None,
    probe: Path | None = None,
    claims: Sequence[Path] = (),
) -> list[str]:
    """Returns what changed. Only `printed` of an entry with basis "frozen" is ever rewritten.

    `claims` are the folders or files with a user's own tests. Nothing is written until every figure
    has been measured.
    """
    if not folder.is_dir():
        raise AuditError(f"{folder}: no such folder")
    require_claims(claims)
    tree, path = Tree.as_it_stands(folder, files_to_list(folder)), folder / LEDGER
    document = _document(tree, path, checkpoint, probe)
    ledger = parse_toml(tomlkit.dumps(document), Ledger, path)
    bundle = Bundle(folder_name(folder), tree, ledger, path, settings, pins_required=False)
    changes = _pin_hub_models(bundle, document)
    keys = [key for key, entry in ledger.rows.items() if entry.is_frozen_figure]
    figures = _measure(bundle, {key for key in keys if key in document["rows"]}, device, claims)

    for key in keys:
        figure = figures.get(key, Unsupported("its `of` is a list, which holds one figure for all"))
        if isinstance(figure, AuditError):
            changes.append(f"{key}: left as it is: {figure}")
        elif figure != (before := ledger.rows[key].printed):
            changes.append(
                f"{key}: {before} → {figure}" if path.exists() and before else f"{key}: {figure}"
            )
            document["rows"][key]["printed"] = figure
    text = ledger_text(document)
    parse_toml(text, Ledger, path)
    if not path.exists() or tomlkit.dumps(document) != read_text(path):
        write_text(path, text)
    write_manifest(folder, tree.hashes)
    return [*changes, *filter(None, [bundle.paper_not_under_test()])]


def _document(tree: Tree, path: Path, checkpoint: Path | None, probe: Path | None) -> Any:
    if not path.exists():
        model, found = find_weights(tree, checkpoint, probe)
        document = new_ledger(tree, model)
        if found:
            add_probe(document, tree, "lm", found)
        return document
    ledger = read_ledger(path)  # A ledger that we cannot read must not be written over.
    document = tomlkit.parse(read_text(path))
    if probe and ledger.checkpoints and next(iter(ledger.checkpoints.values())).file:
        key, entry = next(iter(ledger.checkpoints.items()))
        found = find_weights(tree, Path(entry.file), probe)[1]
        if found and entry.probe is None:
            add_probe(document, tree, key, found)
    return document


def _pin_hub_models(bundle: Bundle, document: Any) -> list[str]:
    """Writes the commit and the hash that an entry lacks. A pin that it has is never replaced."""
    changes = []
    for key, model in bundle.hub_models.items():
        if not model.is_pinned:
            commit, _, digest = model.verified
            document["checkpoints"][key].update(revision=commit, sha256=digest)
            changes.append(f"{key}: pinned {model.repository} at {commit}, sha256 {digest}")
    return changes


def _measure(
    bundle: Bundle, keys: set[str], device: str, claims: Sequence[Path]
) -> dict[str, str | AuditError]:
    """Returns each entry's figure as it will be printed, or the reason why it has none."""
    if device != "cpu":
        from cl33.measure.devices import available_device

        available_device(device)
    no_test = "no test has the claim {}; name the folder with its test after the bundle's"
    figures: dict[str, str | AuditError] = {
        key: Unsupported(no_test.format(bundle.ledger.rows[key].claim)) for key in keys
    }
    try:
        outcomes = run_entries(bundle, keys, device, claims)
    finally:
        bundle.unload_all_but()  # Windows cannot replace a file that is still memory-mapped.
    for case, outcome in outcomes:
        if case.variant:
            figures[case.key] = Unsupported("its test is parametrised, so it has several figures")
        elif isinstance(outcome, Unsupported | UnmetAssumption):
            figures[case.key] = outcome
        elif isinstance(outcome, Row):
            figures[case.key] = _printed(bundle, case, outcome)
        elif isinstance(outcome, AuditError):
            raise outcome
        else:
            cause = f"{type(outcome).__name__}: {first_line(outcome)}"
            raise AuditError(f"{bundle.ledger_path}: rows.{case.key}: {cause}") from outcome
    return figures


def _printed(bundle: Bundle, case: Case, row: Row) -> str:
    if row.measured is None:
        raise AuditError(f"{bundle.ledger_path}: rows.{case.key}: {row.detail}; nothing was frozen")
    decimals = DECIMALS.get(row.unit) if case.claim.decimals is None else case.claim.decimals
    if decimals is None:
        magnitude = math.floor(math.log10(abs(row.measured) or 0.1))
        decimals = max(0, SIGNIFICANT_DIGITS - 1 - magnitude)
    return f"{row.measured:.{decimals}f}"
