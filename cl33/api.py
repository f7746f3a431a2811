"""The Python API: what the commands do, and what a claim's test needs. See docs/researchers.md.

Names are imported when they are first used, so that listing the claims does not load torch.
"""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cl33.audit.assertions import Expected, measured
from cl33.bundle.release import REFERENCE
from cl33.bundle.settings import Settings
from cl33.bundle.slices import Slice
from cl33.bundle.tree import Difference, Tree
from cl33.catalogue import ABLATION, CLAIM_1, CLAIM_2, CUT_NAMED_BY_ENTRY, GRID, Claim, claim
from cl33.cuts import cut
from cl33.errors import AuditError, Unsupported
from cl33.measure.figure import Figure
from cl33.memo import LazyModule
from cl33.runtime.bundle import Bundle

if TYPE_CHECKING:
    from cl33 import harness
    from cl33.bundle import hub_model as peers
    from cl33.foreign.cross_check import Witness
    from cl33.measure import rounding
    from cl33.measure.decoding import Decoding
    from cl33.oplm.record import Record
    from cl33.publish.freeze import freeze
    from cl33.runtime import sizes
    from cl33.runtime.subject import Subject
    from cl33.studies import experiments, inversion, parity, persona, probe_refit, yardsticks

__all__ = [
    "ABLATION",
    "CLAIM_1",
    "CLAIM_2",
    "CUT_NAMED_BY_ENTRY",
    "GRID",
    "AuditError",
    "Bundle",
    "Claim",
    "Decoding",
    "Expected",
    "Figure",
    "Record",
    "Settings",
    "Slice",
    "Subject",
    "Unsupported",
    "Witness",
    "claim",
    "cut",
    "experiments",
    "freeze",
    "harness",
    "inversion",
    "measured",
    "open_bundle",
    "parity",
    "peers",
    "persona",
    "probe_refit",
    "rounding",
    "sizes",
    "verify",
    "yardsticks",
]

_HOMES = {
    "Decoding": "cl33.measure.decoding",
    "Record": "cl33.oplm.record",
    "Subject": "cl33.runtime.subject",
    "Witness": "cl33.foreign.cross_check",
    "freeze": "cl33.publish.freeze",
}
# The modules that compute the built-in claims' figures.
_MODULES = {
    "experiments": "cl33.studies.experiments",
    "harness": "cl33.harness",
    "inversion": "cl33.studies.inversion",
    "parity": "cl33.studies.parity",
    "peers": "cl33.bundle.hub_model",
    "persona": "cl33.studies.persona",
    "probe_refit": "cl33.studies.probe_refit",
    "rounding": "cl33.measure.rounding",
    "sizes": "cl33.runtime.sizes",
    "yardsticks": "cl33.studies.yardsticks",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _MODULES:
        return LazyModule(_MODULES[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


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
    """Returns every difference between a folder and its manifest. An intact one has none."""
    return Tree.of_folder(Path(folder)).differences()
