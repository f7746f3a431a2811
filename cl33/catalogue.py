"""What is known about each claim. A claim is declared once, by `@claim` on the test that checks it.

The ledger's checks, collection, verdicts, the gate and the reports all look it up here.
"""

import inspect
import runpy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypeVar, get_args

from cl33 import paths
from cl33.errors import AuditError

Kind = Literal["integrity", "measurement", "control", "experiment", "witness", "arithmetic"]
KINDS: tuple[Kind, ...] = get_args(Kind)
# The kinds whose figures come from our own passes through a model.
MEASURING: tuple[Kind, ...] = ("measurement", "control", "experiment")

# The parts of the paper that its release lets us test. They run first, in this order.
CLAIM_1, CLAIM_2, GRID = HEADLINE_PARTS = ("Claim 1", "Claim 2", "§3.2")
# The part for a table of cuts from any paper.
ABLATION = "Ablation"

# In `cuts`, this stands for the cut that a ledger entry names in its `of`.
CUT_NAMED_BY_ENTRY = "of"
# The claim of the entries that a run adds by itself, one for each file in the manifest.
MANIFEST_CLAIM = "integrity.manifest"

Test = TypeVar("Test", bound=Callable[..., Any])


@dataclass(frozen=True)
class Claim:
    """`claim` explains each field."""

    name: str
    statement: str = ""
    part: str = ""
    label: str = ""
    kind: Kind = "measurement"
    core: bool = False
    essential: str = ""
    decisive: bool = False
    needs_range: bool = False
    excusable: bool = True
    limit: float | Mapping[str, float] | None = field(default=None, hash=False)
    cuts: tuple[str, ...] = ()
    optional: bool = False
    decimals: int | None = None
    sign: str = ""
    same_on_every_device: bool = True

    def limit_for(self, of: str | None) -> float | None:
        """Returns the upper limit that no ledger may loosen, for an entry with this `of`."""
        return self.limit.get(of or "") if isinstance(self.limit, Mapping) else self.limit


def claim(
    name: str,
    part: str = "",
    label: str = "",
    *,
    kind: Kind = "measurement",
    core: bool = False,
    essential: str = "",
    decisive: bool = False,
    needs_range: bool = False,
    excusable: bool = True,
    limit: float | Mapping[str, float] | None = None,
    cuts: Iterable[str] = (),
    optional: bool = False,
    decimals: int | None = None,
    sign: str = "",
    same_on_every_device: bool = True,
) -> Callable[[Test], Test]:
    """Declares the claim that a test checks. The first line of its docstring is the statement.

    Args:
        name: What ledger entries call it, such as "bottleneck.floor".
        part: The part of the paper that it belongs to, such as `CLAIM_1`.
        label: A few words that name its figure in tables.
        kind: Where its figure comes from, which decides how reports count it.
        core: Whether `-m core` selects it.
        essential: The question that it settles, if its part needs that answer. Of several claims
            that settle the same question, one is enough.
        decisive: Whether a miss refutes its whole part, however a ledger marks it.
        needs_range: Whether a ledger must give it a range. An inexcusable claim always needs one.
        excusable: Whether a ledger may soften a miss with `on_miss` or `slack`.
        limit: An upper limit that no ledger may loosen, or one for each `of` that has one.
        cuts: The cuts that it scores. Naming them lets claims share a pass.
        optional: Whether the test may raise `Unsupported`, which gives the verdict `unmeasured`.
        decimals: How many decimals `cl33 freeze` writes, if not the usual number for the unit.
        sign: What follows a threshold when it is shown, such as "×".
        same_on_every_device: Whether a GPU must give the CPU's figure.
    """
    if kind not in KINDS:
        raise AuditError(f"the claim {name}: its kind must be one of {', '.join(KINDS)}")

    def declare(test: Test) -> Test:
        vars(test)["claim"] = Claim(
            name,
            statement_of(test),
            part,
            label,
            kind,
            core,
            essential,
            decisive,
            needs_range,
            excusable,
            limit,
            tuple(cuts),
            optional,
            decimals,
            sign,
            same_on_every_device,
        )
        return test

    return declare


def statement_of(test: Callable[..., Any]) -> str:
    return (inspect.getdoc(test) or "").partition("\n")[0]


def declared_by(test: object) -> Claim | None:
    return vars(test).get("claim") if inspect.isfunction(test) else None


@cache
def built_in_claims() -> dict[str, Claim]:
    """Returns the claims in `claims/` by name. Their modules load neither torch nor pytest."""
    modules = (runpy.run_path(str(path)) for path in sorted(paths.CLAIMS.glob("test_*.py")))
    found = (declared_by(value) for module in modules for value in module.values())
    return {one.name: one for one in found if one}


def claim_named(name: str) -> Claim | None:
    return built_in_claims().get(name)


def claim_or_default(name: str) -> Claim:
    """Returns a built-in claim, or else what a name alone says about a user's claim.

    A user's "control.mine" is of the kind of our "control." claims, and so for each prefix.
    """
    if known := claim_named(name):
        return known
    prefix = name.partition(".")[0] + "."
    family = [one for one in built_in_claims().values() if one.name.startswith(prefix)]
    if not family:
        return Claim(name)
    kind = family[0].kind
    return Claim(name, kind=kind, core=family[0].core, excusable=kind != "integrity")
