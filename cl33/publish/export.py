"""Writes a bundle of our own model as a release that needs nothing of cl33."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit
import torch

from cl33.audit.run import audit_entries
from cl33.bundle.checkpoints import ARCHITECTURE
from cl33.bundle.files import copy_file, read_text, write_text
from cl33.bundle.manifest import LEDGER, files_to_list, sha256, write_manifest
from cl33.bundle.model_card import named_file
from cl33.bundle.tree import CHAT_TEMPLATE, TOKENIZER_CONFIG, TOKENIZER_FILE, Tree
from cl33.catalogue import CUT_NAMED_BY_ENTRY, STUDIES, built_in_claims
from cl33.cuts import is_built_in
from cl33.errors import AuditError
from cl33.models.designs import OperatorLM
from cl33.models.hub import quiet_transformers
from cl33.oplm import probe as probe_code
from cl33.publish.card import CARD, NOTES, SCRIPT_NAMES, card_text, citation, is_on_card
from cl33.publish.destination import STATED
from cl33.report.schema import Row
from cl33.runtime.bundle import Bundle
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import end_tokens, pretrained_for

WEIGHTS, PROBE = "model.safetensors", "probe.pt"
SCAN_CUTS = ("scan_pinned", "scan_shuffled")
SCRIPTS = ("repro_common.py", "repro_bottleneck.py", "repro_reverse_readout.py")
# A file at the top with such a name, or any visible file in a folder with such a name.
_LEGAL = re.compile(r"(?i)(licen[cs]es?|copying|notices?)([._-][^/]*)?(/[^./][^/]*)*")
_NOT_LEGAL = (".py", ".env", ".key", ".pem")


def export(bundle: Bundle, folder: Path) -> list[str]:
    """Audits the bundle, and writes the release into an empty folder. Returns what to tell."""
    subject = bundle.subject()
    is_ours = ARCHITECTURE in subject.checkpoint.config and type(subject.model) is OperatorLM
    if not is_ours or len(bundle.ledger.checkpoints) > 1:
        raise AuditError(f"{bundle.name}: only one model of cl33's whole design can be exported")
    if differences := bundle.tree.differences():
        raise AuditError(f"{bundle.name}: {differences[0]}; run cl33 freeze first")
    _write_model(subject, folder)
    left_out = dict(_entries_that_cannot_ship(bundle))
    rows = _audited(bundle, left_out)

    (entry,) = bundle.ledger.checkpoints.values()
    named = {one.file for one in bundle.ledger.slices.values()} | {CARD}
    named |= {one.cited_file for one in bundle.ledger.rows.values()}
    rest = bundle.tree.hashes.keys() - {entry.file, entry.probe}
    rest -= {TOKENIZER_FILE, TOKENIZER_CONFIG, CHAT_TEMPLATE}
    legal = {name for name in rest if _LEGAL.fullmatch(name) and not name.endswith(_NOT_LEGAL)}
    for name in (shipped := rest & named | legal):
        if (copy := folder / (NOTES if name == CARD else name)).exists():
            raise AuditError(f"{bundle.name}: a release needs the name {copy.name}; rename yours")
        copy_file(bundle.tree.verified(name), copy)
    _write_statements(bundle, rows, left_out, folder)
    write_manifest(folder, Tree.as_it_stands(folder).hashes)

    told = [f"ships: {', '.join(files_to_list(folder))}"]
    told += [f"leaves out: {', '.join(sorted(rest - shipped))}"] * bool(rest - shipped)
    return told + [f"leaves out rows.{key}: {why}" for key, why in left_out.items()]


def _write_model(subject: Subject, folder: Path) -> None:
    """The tensors keep their stored precision. A probe's config loses the mark of our classes."""
    model, tokenizer = subject.model, pretrained_for(subject.passes)
    assert isinstance(model, OperatorLM)
    network, stored = model.network, next(iter(subject.checkpoint.state.values())).dtype
    network.config.update({"step": subject.checkpoint.known_step})
    network.config.update({f"{end}_token_id": tokenizer.eos_token_id for end in ("eos", "pad")})
    network.generation_config.update(
        eos_token_id=end_tokens(tokenizer) or None, pad_token_id=tokenizer.pad_token_id
    )
    tokenizer.model_max_length = model.context
    with quiet_transformers():
        state = {key: tensor.to(stored) for key, tensor in model.named_parameters()}
        network.save_pretrained(folder, state_dict=state)
        tokenizer.save_pretrained(folder)
    scripts = Path(__file__).with_name("exported")
    for path in (Path(probe_code.__file__), *(scripts / name for name in SCRIPTS)):
        copy_file(path, folder / path.name)
    if subject.weights.probe_file:
        probe = subject.weights.probe_checkpoint
        config = {key: one for key, one in probe.config.items() if key != ARCHITECTURE}
        with (folder / PROBE).open("wb") as file:
            torch.save(probe.metadata | {"config": config, "model_state": probe.state}, file)


def _entries_that_cannot_ship(bundle: Bundle) -> Iterator[tuple[str, str]]:
    has_tape = bundle.subject().checkpoint.config.get("tape_depth")
    for key, entry in bundle.ledger.rows.items():
        if not (claim := built_in_claims().get(entry.claim)):
            yield key, f"the test of {entry.claim} does not ship"
        elif CUT_NAMED_BY_ENTRY in claim.cuts and entry.of and not is_built_in(entry.of):
            yield key, f"the cut {entry.of} does not ship"
        elif has_tape and entry.of in SCAN_CUTS:
            yield key, "our cut reaches the tape memory too, and an outside audit's does not"


def _audited(bundle: Bundle, left_out: dict[str, str]) -> list[Row]:
    """Runs all that states anything, and adds what could not be confirmed to `left_out`."""
    entries = {key: one for key, one in bundle.ledger.rows.items() if key not in left_out}
    kinds = {key: built_in_claims()[one.claim].kind for key, one in entries.items()}
    keys = {key for key, one in entries.items() if one.range or kinds[key] not in STUDIES}
    rows = audit_entries(bundle, keys, "cpu").rows
    for row in rows:
        if row.verdict in ("fail", "error"):
            cure = "freeze again, or declare the miss" if row.verdict == "fail" else ""
            cause = "; ".join(filter(None, (row.detail, "nothing was exported", cure)))
            raise AuditError(f"{bundle.ledger_path}: rows.{row.key}: {cause}")
        if row.verdict == "unmeasured" and entries[row.key].range:
            left_out[row.key] = f"this run did not confirm it: {row.detail}"
    for key, entry in entries.items():
        if term := next((term for term in entry.given if term in left_out), None):
            left_out[key] = f"it needs rows.{term}"
    return [row for row in rows if row.verdict != "unmeasured" and row.key not in left_out]


def _release_ledger(bundle: Bundle, left_out: dict[str, str]) -> Any:
    document: Any = tomlkit.parse(read_text(bundle.ledger_path))
    document.pop("card_arithmetic", None)  # That is about the paper's card, and not this one.
    for entry in document["checkpoints"].values():
        entry.update({"file": WEIGHTS} | ({"probe": PROBE} if "probe" in entry else {}))
    for key, entry in list(document["rows"].items()):
        if named_file(entry.get("source", "")) == CARD:
            entry["source"] = entry["source"].replace(CARD, NOTES, 1)
        if isinstance(entry.get("of"), list):
            entry["of"] = [one for one in entry["of"] if f"{key}-{one}" not in left_out]
        if key in left_out or entry.get("of") == []:
            del document["rows"][key]
    return document


def _write_statements(
    bundle: Bundle, rows: list[Row], left_out: dict[str, str], folder: Path
) -> None:
    """Writes the three files that state the figures: for cl33, for people and for the scripts."""
    ledger, document = bundle.ledger, _release_ledger(bundle, left_out)
    stated: dict[str, dict[str, object]] = {}
    scripted = []
    for row in filter(is_on_card, rows):
        if ledger.rows[row.key].printed is None or row.key not in document["rows"]:
            continue
        # On a card, a frozen figure becomes its author's statement.
        basis = "ours" if row.basis == "frozen" else row.basis
        document["rows"][row.key].update(basis=basis, source=citation(row))
        of = ledger.slices[row.slice or ""]
        if row.claim in SCRIPT_NAMES and row.verdict == "pass" and of.file and of.every == 1:
            figures = stated.setdefault(bundle.tree.hashes[of.file], {})
            figures[SCRIPT_NAMES[row.claim].format(row.of)] = row.low, row.high, row.expected
            scripted.append(row)
    notes = bundle.tree.verified(CARD) if CARD in bundle.tree.hashes else None
    write_text(folder / LEDGER, tomlkit.dumps(document))
    is_centred = bundle.subject().checkpoint.training["centred"]
    write_text(folder / CARD, card_text(ledger, rows, scripted, notes, is_centred))
    # By these hashes a later export knows that it replaces nobody's work.
    stated["files"] = {name: sha256(folder / name) for name in (*files_to_list(folder), LEDGER)}
    write_text(folder / STATED, json.dumps(stated, indent=1) + "\n")
