"""What a process has read, bound and run so far, for the receipt."""

import platform
import sys
from importlib import metadata
from typing import Any

from pydantic import BaseModel

from cl33 import __version__
from cl33.audit.state import State
from cl33.report.schema import Passage, SliceFacts

LIBRARIES = ("torch", "numpy", "scipy", "transformers", "datasets", "huggingface_hub", "pytest")


class Facts(BaseModel):
    files: dict[str, str] = {}
    bindings: dict[str, list[str]] = {}
    slices: dict[str, SliceFacts] = {}
    notes: dict[str, None] = {}
    resumed: dict[str, list[int]] = {}
    witness: dict[str, str] = {}
    protocol: dict[str, Any] = {}
    environment: dict[str, str] = {}
    passage: Passage | None = None

    def absorb(self, other: "Facts") -> None:
        """Workers report in any order, so nothing here may depend on it."""
        for name in ("files", "slices", "notes", "resumed", "witness", "protocol", "environment"):
            getattr(self, name).update(getattr(other, name))
        for name, evidence in other.bindings.items():
            self.bindings[name] = max(evidence, self.bindings.get(name, []), key=len)
        self.passage = self.passage or other.passage


def gather_facts(state: State) -> Facts:
    bundle = state.bundle
    subjects = bundle.subjects.values()
    fresh = bundle.tree.found.keys() - state.files_told
    state.files_told |= fresh
    facts = Facts(
        files={name: bundle.tree.found[name] for name in fresh},
        bindings={
            one.weights.name: one.weights.evidence for one in subjects if one.weights.evidence
        },
        slices={
            name: SliceFacts(
                rows=len(rows.ids),
                length=rows.ids.shape[1],
                sha256=rows.sha256,
                protocol=rows.protocol,
            )
            for name, rows in bundle.slices.items()
        },
        notes={note: None for subject in subjects for note in subject.passes.notes},
        resumed={name: rows for one in subjects for name, rows in one.passes.resumed.items()},
        witness=state.witness,
        passage=state.passage,
    )
    if subjects:
        from cl33.measure.devices import device_name, precision
        from cl33.measure.method import protocol_summary

        facts.protocol = protocol_summary()
        facts.environment = precision()
        facts.environment |= {f"device {one.device}": device_name(one.device) for one in subjects}
    return facts


def versions() -> dict[str, str]:
    found = {"cl33": __version__, "python": platform.python_version(), "platform": sys.platform}
    return found | {library: metadata.version(library) for library in LIBRARIES}
