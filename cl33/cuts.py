"""The named ways of damaging a model. To add a cut, add a line to `CUTS`."""

import re
from dataclasses import dataclass
from typing import Literal

from cl33.errors import AuditError

NATIVE, OPS_OFF = "native", "ops_off"


@dataclass(frozen=True)
class Cut:
    """A cut replaces some streams of the record, or else is one that the readout makes itself."""

    name: str
    label: str
    streams: tuple[str, ...] = ()
    # "scale" multiplies by `factor`, "mean" gives the mean over the slice, and "other" gives the
    # stream of a far row. "inner" leaves the record alone and asks the readout for this cut.
    edit: Literal["none", "zero", "scale", "mean", "other", "inner"] = "none"
    factor: float = 1.0


CUTS = {
    cut.name: cut
    for cut in (
        Cut(NATIVE, "intact"),
        Cut(OPS_OFF, "Bs zeroed (ops-off)", ("Bs",), "zero"),
        Cut("Bq_off", "Bq zeroed", ("Bq",), "zero"),
        Cut("Bk_off", "Bk zeroed", ("Bk",), "zero"),
        Cut("record_off", "all three streams zeroed", ("Bs", "Bq", "Bk"), "zero"),
        # The inner cuts leave the tower's direct view of Bs intact.
        Cut("scan_pinned", "the scan held still", edit="inner"),
        Cut("scan_shuffled", "the scan shuffled in time", edit="inner"),
        Cut("eta_off", "the attention zeroed", edit="inner"),
        Cut("Bs_mean", "Bs at its mean", ("Bs",), "mean"),
        Cut("Bs_other", "Bs from another row", ("Bs",), "other"),
        Cut("Bs_times_0.5", "Bs times 0.5", ("Bs",), "scale", 0.5),
        Cut("Bs_alone", "Bs alone", ("Bq", "Bk"), "mean"),
        Cut("Bq_alone", "Bq alone", ("Bs", "Bk"), "mean"),
        Cut("Bk_alone", "Bk alone", ("Bs", "Bq"), "mean"),
    )
}
INNER_CUTS = tuple(name for name, cut in CUTS.items() if cut.edit == "inner")
SCALED = re.compile(r"Bs_times_(\d+(?:\.\d+)?)")


def find_cut(name: str) -> Cut | None:
    """Returns a cut of the table, or `Bs_times_` with any factor."""
    if scaled := SCALED.fullmatch(name):
        return Cut(name, f"Bs times {scaled[1]}", ("Bs",), "scale", float(scaled[1]))
    return CUTS.get(name)


def cut_named(name: str) -> Cut:
    if cut := find_cut(name):
        return cut
    raise AuditError(f"there is no cut named {name}; there are {', '.join(CUTS)}")
