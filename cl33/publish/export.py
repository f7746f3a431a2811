"""Writes a bundle of our own model as a release that needs nothing of cl33."""

import json
import tempfile
from pathlib import Path
from typing import Any

import tomlkit
import torch
from safetensors.torch import save

from cl33.audit.run import audit_entries
from cl33.bundle.checkpoints import ARCHITECTURE
from cl33.bundle.files import copy_file, read_text, write_text
from cl33.bundle.manifest import LEDGER, write_manifest
from cl33.bundle.tokenizer import separator
from cl33.bundle.tree import CONFIG_FILE, STEPS, TOKENIZER_CONFIG, TOKENIZER_FILE, Tree
from cl33.catalogue import STUDIES, claim_or_default
from cl33.errors import AuditError
from cl33.models.lm import OperatorLM
from cl33.publish.card import CARD, NOTES, SCRIPT_NAMES, card_text, citation, is_on_card
from cl33.publish.model_code import model_code
from cl33.report.schema import Row
from cl33.runtime.bundle import Bundle
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import chat_template, tokenizer_for

WEIGHTS, PROBE = "model.safetensors", "probe.pt"
SCAN_CUTS = ("scan_pinned", "scan_shuffled")
SCRIPTS = ("repro_common.py", "repro_bottleneck.py", "repro_reverse_readout.py")


def export(bundle: Bundle, folder: Path) -> None:
    """The bundle is audited first, and `folder` appears only once it is whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise AuditError(f"{folder}: exists; name a new or empty folder")
    if bundle.tree.folder and folder.resolve().is_relative_to(bundle.tree.folder.resolve()):
        raise AuditError(f"{folder}: lies inside the bundle; name a folder outside it")
    subject = bundle.subject()
    is_ours = ARCHITECTURE in subject.checkpoint.config and type(subject.model) is OperatorLM
    if not is_ours or len(bundle.ledger.checkpoints) > 1:
        raise AuditError(f"{bundle.name}: only one model of cl33's whole design can be exported")
    files = _model_files(subject)
    rows = _audited(bundle)

    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent) as scratch:
        (staged := Path(scratch, "release")).mkdir()
        _copy_the_rest(bundle, staged)
        _write_weights(subject, staged)
        for name, text in (files | _statements(bundle, rows)).items():
            write_text(staged / name, text)
        write_manifest(staged, Tree.as_it_stands(staged).hashes)
        folder.mkdir(exist_ok=True)
        for path in staged.iterdir():
            path.rename(folder / path.name)


def _audited(bundle: Bundle) -> list[Row]:
    """Runs all but the studies, so that no release states a figure that its weights do not give."""
    if differences := bundle.tree.differences():
        raise AuditError(f"{bundle.name}: {differences[0]}; run cl33 freeze first")
    entries = bundle.ledger.rows
    keys = {key for key in entries if claim_or_default(entries[key].claim).kind not in STUDIES}
    rows = audit_entries(bundle, keys, "cpu").rows
    for row in rows:
        if row.verdict in ("fail", "error"):
            raise AuditError(
                f"{bundle.ledger_path}: rows.{row.key}: {row.detail}; nothing was exported"
            )
    return [row for row in rows if row.verdict != "unmeasured"]


def _copy_the_rest(bundle: Bundle, folder: Path) -> None:
    """Copies the slices and the notices. The bundle's own README gives way to the card."""
    (entry,) = bundle.ledger.checkpoints.values()
    for name in bundle.tree.hashes.keys() - {entry.file, entry.probe}:
        if not name.startswith(f"{STEPS}/"):
            copy_file(bundle.tree.verified(name), folder / (NOTES if name == CARD else name))


def _write_weights(subject: Subject, folder: Path) -> None:
    """The tensors keep their stored precision. A config loses the mark of our own classes."""
    state = {f"lm.{key}": tensor.contiguous() for key, tensor in subject.checkpoint.state.items()}
    (folder / WEIGHTS).write_bytes(save(state, {"format": "pt"}))
    if subject.weights.probe_file:
        probe = subject.weights.probe_checkpoint
        config = {key: one for key, one in probe.config.items() if key != ARCHITECTURE}
        with (folder / PROBE).open("wb") as file:
            torch.save(probe.metadata | {"config": config, "model_state": probe.state}, file)


def _model_files(subject: Subject) -> dict[str, str]:
    """Returns the code, the config and the tokenizer, by file name."""
    assert isinstance(subject.model, OperatorLM)
    tokenizer = tokenizer_for(subject.passes)
    end = separator(tokenizer)
    config = subject.model.config.model_dump() | {
        "model_type": "cl33_oplm",
        "architectures": ["OperatorForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_cl33.OperatorConfig",
            "AutoModelForCausalLM": "modeling_cl33.OperatorForCausalLM",
        },
        "dtype": "float32",
        "use_cache": False,
        "eos_token_id": end,
        "step": subject.checkpoint.known_step,
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": None if end is None else tokenizer.id_to_token(end),
        "model_max_length": subject.model.context,
        "chat_template": chat_template(subject.weights),
    }
    scripts = Path(__file__).with_name("exported")
    return {name: read_text(scripts / name) for name in SCRIPTS} | {
        "modeling_cl33.py": model_code(),
        CONFIG_FILE: _json(config),
        TOKENIZER_FILE: tokenizer.to_str(),
        TOKENIZER_CONFIG: _json(tokenizer_config),
    }


def _statements(bundle: Bundle, rows: list[Row]) -> dict[str, str]:
    """Returns the three files that state the figures: for cl33, for the scripts and for people."""
    ledger = bundle.ledger
    document: Any = tomlkit.parse(read_text(bundle.ledger_path))
    document.pop("card_arithmetic", None)  # That is about the paper's card, and not this one.
    for entry in document["checkpoints"].values():
        entry.update({"file": WEIGHTS} | ({"probe": PROBE} if "probe" in entry else {}))
    for entry in document["rows"].values():
        if CARD in entry.get("source", ""):
            entry["source"] = entry["source"].replace(CARD, NOTES)
    # Our scan cuts reach the tape memory too. An outside audit's do not, so their figures differ.
    if bundle.subject().checkpoint.config.get("tape_depth"):
        for key in [key for key, one in document["rows"].items() if one.get("of") in SCAN_CUTS]:
            del document["rows"][key]
        rows = [row for row in rows if row.of not in SCAN_CUTS]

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
    return {
        LEDGER: tomlkit.dumps(document),
        "stated.json": _json(stated),
        CARD: card_text(ledger, rows, scripted, CARD in bundle.tree.hashes),
    }


def _json(data: object) -> str:
    return json.dumps(data, indent=1) + "\n"
