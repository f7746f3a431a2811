"""The named ablations, or cuts. To add a built-in one, add a line to `CUTS`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, TypeVar

from cl33.errors import AuditError

NATIVE, OPS_OFF = "native", "ops_off"
# The swap test is requested like a cut, because it reuses the native pass.
SWAP = "swap"

Function = Callable[[Any], Any]  # From a record to a record.
Registered = TypeVar("Registered", bound=Function)


@dataclass(frozen=True)
class Cut:
    """A cut edits streams of the record, replaces a module's output, or acts inside the readout."""

    name: str
    label: str
    streams: tuple[str, ...] = ()
    # "scale" multiplies by `factor`, "mean" gives the mean over the slice, and "other" gives the
    # stream of a far row. "inner" leaves the record alone and asks the readout for this cut.
    edit: Literal["none", "zero", "scale", "mean", "other", "inner", "function"] = "none"
    factor: float = 1.0
    function: Function | None = None
    module: str = ""  # If it is given, "zero" and "mean" replace this module's output.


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
        Cut("wedge_off", "the wedge memory zeroed", edit="inner"),
        Cut("tape_off", "the tape memory zeroed", edit="inner"),
        Cut("Bs_mean", "Bs at its mean", ("Bs",), "mean"),
        Cut("Bs_other", "Bs from another row", ("Bs",), "other"),
        Cut("Bs_times_0.5", "Bs times 0.5", ("Bs",), "scale", 0.5),
        Cut("Bs_alone", "Bs alone", ("Bq", "Bk"), "mean"),
        Cut("Bq_alone", "Bq alone", ("Bs", "Bk"), "mean"),
        Cut("Bk_alone", "Bk alone", ("Bs", "Bq"), "mean"),
    )
}
INNER_CUTS = ("scan_pinned", "scan_shuffled", "eta_off")  # The three of §3.2.
SCALED = re.compile(r"Bs_times_(\d+(?:\.\d+)?)")
OF_A_MODULE = re.compile(r"(zero|mean):(\S+)")

# Users' cuts. Each definition is cached under its own "name#number", so a redefined function
# never gets the old one's results.
_USERS: dict[str, Cut] = {}
_NUMBERS = count(1)
UNNAMED = "your function"


def cut(name: str) -> Callable[[Registered], Registered]:
    """Registers a function from record to record, so that its name can stand in a ledger."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise AuditError(f'a cut needs a name of letters, digits and _, as in @cut("mine"): {name}')
    if name == SWAP or is_built_in(name):
        raise AuditError(f"{name} is a built-in cut; give yours another name")

    def register(function: Registered) -> Registered:
        _USERS[name] = _define(name, function)
        return function

    return register


def _define(name: str, function: Function) -> Cut:
    defined = Cut(f"{name}#{next(_NUMBERS)}", name, edit="function", function=function)
    return _USERS.setdefault(defined.name, defined)


def public_name(name: str) -> str:
    """Drops the #number from a user's cut."""
    return re.sub(r"#\d+", "", name)


@contextmanager
def named(cut: str | Function) -> Iterator[str]:
    """Yields a cut's name. A bare function gets a new one each time, as it may not be pure."""
    if isinstance(cut, str):
        yield cut_named(cut).name
        return
    name = _define(UNNAMED, cut).name
    try:
        yield name
    finally:
        del _USERS[name]


def find_cut(name: str) -> Cut | None:
    """Returns a cut of the table, `Bs_times_` with any factor, a module's cut, or a user's."""
    if scaled := SCALED.fullmatch(name):
        return Cut(name, f"Bs times {scaled[1]}", ("Bs",), "scale", float(scaled[1]))
    if part := OF_A_MODULE.fullmatch(name):
        if part[1] == "zero":
            return Cut(name, f"{part[2]} zeroed", edit="zero", module=part[2])
        return Cut(name, f"{part[2]} at its mean", edit="mean", module=part[2])
    return CUTS.get(name) or _USERS.get(name)


def is_built_in(name: str) -> bool:
    return name not in _USERS and find_cut(name) is not None


def cut_named(name: str) -> Cut:
    if found := find_cut(name):
        return found
    raise AuditError(
        f"there is no cut named {name}; there are {', '.join(CUTS)}, zero:MODULE and mean:MODULE."
        " For one of your own, add the file that registers it to the command"
    )
