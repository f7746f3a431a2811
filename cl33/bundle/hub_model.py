"""A plain model on the Hub that a ledger names, pinned by its commit and its weights' hash."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cl33.bundle.download import Absent, hub_file
from cl33.bundle.files import read_text
from cl33.bundle.manifest import sha256
from cl33.errors import AuditError, ManifestMismatch

# `transformers` loads the first of these that a model has. An index lists the weights' shards.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Found(NamedTuple):
    commit: str
    file: str
    sha256: str


@dataclass(frozen=True)
class HubModel:
    """With `pins_required` off, a missing pin is let through, so that freeze can write it."""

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
        """Downloads the weights, and holds them against the pin."""
        if self.pins_required and not self.is_pinned:
            cure = "cl33 freeze writes them into the ledger"
            raise AuditError(f"{self}: needs a commit as its revision, and a sha256; {cure}")
        path = self._weights()
        if path.suffix == ".json":
            shards = sorted(set(json.loads(read_text(path))["weight_map"].values()))
            files = (hub_file(self.repository, one, revision=path.parent.name) for one in shards)
            digest = hashlib.sha256("".join(map(sha256, files)).encode()).hexdigest()
        else:
            digest = sha256(path)
        if self.sha256 not in (None, digest):
            hashes = f"sha256 {digest[:12]}..., pinned {(self.sha256 or '')[:12]}..."
            raise ManifestMismatch(f"{self}: its weights do not match the ledger's pin ({hashes})")
        return Found(path.parent.name, path.name.removesuffix(".index.json"), digest)

    def _weights(self) -> Path:
        errors = []
        for name in WEIGHT_FILES:
            try:
                return hub_file(self.repository, name, revision=self.revision)
            except Absent as error:
                errors.append(error)
        raise errors[0]
