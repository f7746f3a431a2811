"""The Python API: what the commands do, and what a claim's test needs. See docs/own-model.md."""

from pathlib import Path

from cl33.audit.verdicts import Expected
from cl33.bundle.release import REFERENCE
from cl33.bundle.settings import Settings
from cl33.bundle.slices import Slice
from cl33.bundle.tree import Difference, Tree
from cl33.errors import AuditError, Unsupported
from cl33.freezing.freeze import freeze
from cl33.measure.decoding import Decoding
from cl33.measure.figure import Figure
from cl33.record import Record
from cl33.runtime.bundle import Bundle
from cl33.runtime.subject import Subject

__all__ = [
    "AuditError",
    "Bundle",
    "Decoding",
    "Expected",
    "Figure",
    "Record",
    "Settings",
    "Slice",
    "Subject",
    "Unsupported",
    "freeze",
    "open_bundle",
    "verify",
]


def open_bundle(
    bundle: str | Path = REFERENCE,
    ledger: str | Path | None = None,
    *,
    trust_code: bool = False,
    adapter: str | Path | None = None,
) -> Bundle:
    """`bundle` is "reference", "published" or a folder. Weights are read when they are needed."""
    settings = Settings(trust_code=trust_code, adapter=Path(adapter) if adapter else None)
    return Bundle.open(bundle, ledger, settings)


def verify(folder: str | Path) -> list[Difference]:
    """Every difference between a folder and its manifest, by kind. Empty if it is intact."""
    return Tree.of_folder(Path(folder)).differences()
