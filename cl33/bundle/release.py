"""Tells the published release and the reference bundle from any other folder."""

import re
from pathlib import Path

from cl33 import paths
from cl33.bundle.ledger import published_release
from cl33.bundle.manifest import MANIFEST
from cl33.bundle.tree import Tree

REFERENCE, PUBLISHED = "reference", "published"
# The release and our reference use GPT-2's tokenizer.
TOKENIZER, VOCABULARY, END_OF_TEXT = "openai-community/gpt2", 50257, 50256
MAX_PADDED_VOCABULARY = 50432


def is_gpt2_sized(vocab_size: int) -> bool:
    """Whether GPT-2's tokens, a few added ones and padding fit. Other vocabularies may fit too."""
    return VOCABULARY <= vocab_size <= MAX_PADDED_VOCABULARY


def has_release_names(tree: Tree) -> bool:
    listed = {name.rpartition("/")[2] for name in tree.hashes}
    return any(name.endswith(".pt") and name in listed for name in published_release().files)


def differences_from_pins(tree: Tree) -> list[str]:
    """If the tree has the release's file names, lists where its hashes differ from our pins."""
    if not has_release_names(tree):
        return []
    pins = {name: pin.sha256 for name, pin in published_release().files.items()}
    hashes = {name: tree.found.get(name, digest) for name, digest in tree.hashes.items()}
    hashes.pop(MANIFEST, None)
    causes = dict.fromkeys(pins.keys() - hashes.keys(), "not listed here")
    causes |= dict.fromkeys(hashes.keys() - pins.keys(), "not in the pinned revision")
    causes |= {name: "other bytes" for name in pins.keys() & hashes if pins[name] != hashes[name]}
    return [f"{name}: {cause}" for name, cause in sorted(causes.items())]


def folder_name(folder: Path) -> str:
    """Returns a name that is safe in a test id. Only our bundles may use our names."""
    if folder.resolve() == paths.REFERENCE.resolve():
        return REFERENCE
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", folder.resolve().name)[:60] or "folder"
    return f"folder-{name}" if name.lower().startswith((REFERENCE, PUBLISHED)) else name
