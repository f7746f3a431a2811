"""A `transformers` model on the Hub or in a folder: its name, its files and their pinned hash."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cl33.bundle.damage import incompleteness
from cl33.bundle.download import Absent, hub_file
from cl33.bundle.files import read_json
from cl33.bundle.manifest import MANIFEST, sha256
from cl33.bundle.tree import CONFIG_FILE
from cl33.errors import AuditError, ManifestMismatch

# `transformers` loads the first of these that a model has. An index lists the weights' shards.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILE = "adapter_config.json"
# The prose checkpoint saw 11.2B tokens: Pythia's step 5,340, at 2,097,152 tokens a step. Pythia is
# published every 1,000 steps.
MATCHED_PEER = "EleutherAI/pythia-160m@step5000"


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits org/model@revision into its two parts. A folder keeps its whole name."""
    repository, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    return repository, revision or None


def require_complete_files(name: str) -> None:
    """After a model's folder has failed to load, names a file in it that is incomplete."""
    # Formats for other frameworks are often left as pointers on purpose, so they do not count.
    for pattern in ("*.safetensors", "*.json", "*.txt", "*.model", "pytorch_model*.bin"):
        for path in sorted(Path(name).glob(pattern)):
            if path.is_file() and (cause := incompleteness(path)):
                raise AuditError(f"{path}: {cause}")


def download_command(name: str) -> str:
    repository, revision = split_revision(name)
    return f"hf download {repository}" + (f" --revision {revision}" if revision else "")


def matching_caution(peer: str) -> str:
    if peer == MATCHED_PEER:
        return f"the peer {peer} is token-matched to the paper's prose checkpoint, and to no other"
    return f"the peer {peer} is not token-matched; the paper's is nearest to {MATCHED_PEER}"


def shards(weights: Path) -> list[str]:
    """Returns the names of the files that hold the tensors. `weights` is one of WEIGHT_FILES."""
    if weights.suffix != ".json":
        return [weights.name]
    return sorted(set(read_json(weights).get("weight_map", {}).values()))


def download_model(repository: str, revision: str | None) -> Path:
    """Downloads one commit's config and weights, and returns the weights' file or their index.

    `transformers` then loads that folder. Given a name on the Hub, it would ask for a pull request
    in the owner's repository, to convert a .bin file.
    """
    from huggingface_hub import try_to_load_from_cache

    outages: list[AuditError] = []
    commit: str | None = None

    def first_of(*names: str) -> Path | AuditError:
        absent: list[AuditError] = []
        for name in names:
            # The cache remembers a 404. After a network error, asking only it avoids more waits.
            is_known = try_to_load_from_cache(repository, name, revision=commit) if commit else None
            options = {
                "revision": commit or revision,
                "local_files_only": bool(is_known or outages),
            }
            try:
                return hub_file(repository, name, **options)
            except AuditError as error:
                (absent if isinstance(error, Absent) else outages).append(error)
        return [*outages, *absent][0]

    if isinstance(config := first_of(CONFIG_FILE, ADAPTER_FILE), AuditError):
        raise config
    commit = config.parent.name
    weights = first_of(*WEIGHT_FILES)
    for name in (ADAPTER_FILE, MANIFEST):
        first_of(name)
    refuse_adapter(config.parent, repository)
    if isinstance(weights, AuditError):
        raise weights
    for name in shards(weights):
        hub_file(repository, name, revision=commit)
    return weights


def refuse_adapter(folder: Path, name: str) -> None:
    if (folder / ADAPTER_FILE).exists():
        cure = "merge it into the weights, with peft's merge_and_unload"
        raise AuditError(f"{name}: holds a LoRA or other adapter ({ADAPTER_FILE}); {cure}")


class Found(NamedTuple):
    commit: str
    file: str
    sha256: str


@dataclass(frozen=True)
class HubModel:
    """With `pins_required` off, the commit and hash may be missing, so that freeze can add them."""

    repository: str
    revision: str | None = None
    sha256: str | None = None
    pins_required: bool = True

    def __str__(self) -> str:
        return self.repository + (f"@{self.revision}" if self.revision else "")

    @property
    def is_pinned(self) -> bool:
        return bool(self.sha256 and re.fullmatch("[0-9a-f]{40}", self.revision or ""))

    @cached_property
    def verified(self) -> Found:
        """Downloads the weights, and checks them against the pin."""
        if self.pins_required and not self.is_pinned:
            cure = "cl33 freeze writes them into the ledger"
            raise AuditError(f"{self}: needs a commit as its revision, and a sha256; {cure}")
        path = download_model(self.repository, self.revision)
        digest = "".join(sha256(path.parent / name) for name in shards(path))
        if path.suffix == ".json":
            digest = hashlib.sha256(digest.encode()).hexdigest()
        if self.sha256 not in (None, digest):
            hashes = f"sha256 {digest[:12]}..., pinned {(self.sha256 or '')[:12]}..."
            raise ManifestMismatch(f"{self}: its weights do not match the ledger's pin ({hashes})")
        return Found(path.parent.name, path.name.removesuffix(".index.json"), digest)
