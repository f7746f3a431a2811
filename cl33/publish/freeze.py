"""Writes a bundle's manifest, and its own figures as regression values.

The figures come from the claims' tests, through the same assertions that will compare them.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from cl33.audit.run import audit_entries, require_claims
from cl33.bundle.contents import find_weights
from cl33.bundle.files import parse_toml, read_text, write_text
from cl33.bundle.ledger import Entry, Ledger, read_ledger
from cl33.bundle.manifest import LEDGER, files_to_list, write_manifest
from cl33.bundle.printed import printed_like
from cl33.bundle.release import folder_name, has_release_names
from cl33.bundle.settings import Settings
from cl33.bundle.tree import Tree
from cl33.errors import AuditError, UnmetAssumption
from cl33.publish.template import add_probe, ledger_text, new_ledger, revision_ledger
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
    restate: bool = False,
    studies: bool = False,
) -> list[str]:
    """Returns what changed. It rewrites frozen figures, and with `restate` missed stated ones.

    `claims` are the folders or files with a user's own tests. Nothing is written until every figure
    has been measured.
    """
    if not folder.is_dir():
        raise AuditError(f"{folder}: no such folder")
    require_claims(claims)
    tree, path = Tree.as_it_stands(folder, files_to_list(folder)), folder / LEDGER
    if restate and not path.exists() and has_release_names(tree):
        document = revision_ledger(tree)
    else:
        document = _document(tree, path, checkpoint, probe, studies)
    ledger = parse_toml(tomlkit.dumps(document), Ledger, path)
    bundle = Bundle(folder_name(folder), tree, ledger, path, settings, pins_required=False)
    changes = _pin_hub_models(bundle, document)

    def is_due(entry: Entry) -> bool:
        return entry.is_frozen_figure or (restate and entry.printed is not None)

    # An arithmetic entry is made of other entries' figures, so those are rewritten first.
    for is_derived in (False, True):
        bundle.ledger = ledger = parse_toml(tomlkit.dumps(document), Ledger, path)
        due = [
            key for key, one in ledger.rows.items() if is_due(one) and bool(one.given) == is_derived
        ]
        outcomes = _measure(bundle, {key for key in due if key in document["rows"]}, device, claims)
        for key in due:
            entry = ledger.rows[key]
            outcome = outcomes.get(key, "its `of` is a list, which has one figure")
            if isinstance(outcome, str):
                changes += [f"{key}: left as it is: {outcome}"] * (not is_derived)
            elif (figure := _printed(entry, outcome)) != entry.printed:
                before = (
                    f"{entry.printed} → " if entry.printed and (path.exists() or restate) else ""
                )
                changes.append(f"{key}: {before}{figure}")
                document["rows"][key]["printed"] = figure
                if entry.basis == "paper":  # The paper never stated this figure.
                    document["rows"][key]["basis"] = "ours"
    text = ledger_text(document)
    parse_toml(text, Ledger, path)
    if not path.exists() or tomlkit.dumps(document) != read_text(path):
        write_text(path, text, is_update=True)
    write_manifest(folder, tree.hashes)
    return [*changes, *filter(None, [bundle.paper_not_under_test()])]


def _document(
    tree: Tree, path: Path, checkpoint: Path | None, probe: Path | None, studies: bool
) -> Any:
    if not path.exists():
        model, found = find_weights(tree, checkpoint, probe)
        document = new_ledger(tree, model, studies or bool(found))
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
) -> dict[str, Row | str]:
    """Returns each entry's result, or the reason why it has none."""
    no_test = "no test has the claim {}; name the folder with its test after the bundle's"
    found: dict[str, Row | str] = {
        key: no_test.format(bundle.ledger.rows[key].claim) for key in keys
    }
    for row in audit_entries(bundle, keys, device, claims).rows if keys else ():
        # WikiText needs a download, which the rest does not.
        is_wikitext = row.slice and bundle.ledger.slices[row.slice].wikitext
        if row.variant:
            found[row.key] = "its test is parametrised, so it has several figures"
        elif row.measured is not None:
            found[row.key] = row
        elif row.is_unsupported or row.raised == UnmetAssumption.__name__ or is_wikitext:
            found[row.key] = row.detail
        else:
            raise AuditError(f"rows.{row.key}: {row.detail}; nothing was frozen")
    return found


def _printed(entry: Entry, row: Row) -> str:
    assert row.measured is not None
    if (stated := entry.printed) and not entry.is_frozen_figure:
        is_met = row.verdict in ("pass", "reported")
        return stated if is_met else printed_like(row.measured, stated, entry.digits)
    decimals = DECIMALS.get(row.unit) if row.decimals is None else row.decimals
    if decimals is None:
        magnitude = math.floor(math.log10(abs(row.measured) or 0.1))
        decimals = max(0, SIGNIFICANT_DIGITS - 1 - magnitude)
    return f"{row.measured:.{decimals}f}"
