"""What a process has read, bound and run so far, for the receipt."""

import platform
import sys
from importlib import metadata
from typing import Any

from pydantic import BaseModel

from cl33 import __version__
from cl33.audit.state import State
from cl33.report.schema import Passage, SliceFacts, Training

LIBRARIES = ("torch", "numpy", "scipy", "transformers", "datasets", "huggingface_hub", "pytest")


class Facts(BaseModel):
    files: dict[str, str] = {}
    bindings: dict[str, list[str]] = {}
    training: dict[str, Training] = {}
    slices: dict[str, SliceFacts] = {}
    notes: dict[str, None] = {}
    resumed: dict[str, list[int]] = {}
    witness: dict[str, str] = {}
    protocol: dict[str, Any] = {}
    environment: dict[str, str] = {}
    passage: Passage | None = None

    def absorb(self, other: "Facts") -> None:
        """Workers report in any order, so nothing here may depend on it."""
        for name in Facts.model_fields.keys() - {"bindings", "passage"}:
            getattr(self, name).update(getattr(other, name))
        for name, evidence in other.bindings.items():
            self.bindings[name] = max(evidence, self.bindings.get(name, []), key=len)
        self.passage = self.passage or other.passage


def gather_facts(state: State) -> Facts:
    """Each file's hash is sent once, since a bundle may have thousands."""
    done = state.bundle.provenance()
    fresh = done.files.keys() - state.files_reported
    state.files_reported |= fresh
    slices = {
        name: SliceFacts(
            rows=len(rows.ids), length=rows.ids.shape[1], sha256=rows.sha256, protocol=rows.protocol
        )
        for name, rows in done.slices.items()
    }
    return Facts(
        files={name: done.files[name] for name in fresh},
        bindings=done.bindings,
        training={name: Training(**found) for name, found in done.training.items()},
        slices=slices,
        notes=dict.fromkeys(done.notes),
        resumed=done.resumed,
        protocol=done.protocol,
        environment=done.environment,
        witness=done.outputs,
        passage=state.passage,
    )


def versions() -> dict[str, str]:
    found = {"cl33": __version__, "python": platform.python_version(), "platform": sys.platform}
    return found | {library: metadata.version(library) for library in LIBRARIES}
