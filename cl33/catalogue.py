"""What is known about each claim. A claim is declared once, by `@claim` on its test."""

import ast
import inspect
import runpy
import textwrap
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from cl33 import paths
from cl33.errors import AuditError
from cl33.ranges import Range

Kind = Literal["integrity", "measurement", "control", "experiment", "witness", "arithmetic"]
KINDS: tuple[Kind, ...] = get_args(Kind)
STUDIES: tuple[Kind, ...] = ("control", "experiment")
# The kinds whose figures come from our own passes through a model.
MEASURING: tuple[Kind, ...] = ("measurement", *STUDIES)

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
    """`claim` explains most fields. The last two are read off the test."""

    name: str
    part: str = ""
    label: str = ""
    kind: Kind = "measurement"
    core: bool = False
    essential: bool = False
    excusable: bool = True
    cuts: tuple[str, ...] = ()
    optional: bool = False
    decimals: int | None = None
    unit: str = "number"
    statement: str = ""
    threshold: Range | None = None  # For listings. A run judges by the assertion itself.


# Each claim that has been declared, by its file, and then by its line and name.
DECLARATIONS: dict[Path, dict[tuple[int, str], Claim]] = {}


def claim(
    name: str,
    part: str = "",
    label: str = "",
    *,
    kind: Kind = "measurement",
    core: bool = False,
    essential: bool = False,
    excusable: bool = True,
    cuts: Iterable[str] = (),
    optional: bool = False,
    decimals: int | None = None,
    unit: str = "number",
) -> Callable[[Test], Test]:
    """Declares the claim that a test checks. The first line of its docstring is the statement.

    Args:
        name: What ledger entries call it, such as "bottleneck.floor".
        part: The claim of the paper that it belongs to, such as `CLAIM_1`.
        label: A few words that name its figure in tables.
        kind: Where its figure comes from, which decides how reports count it.
        core: Whether `-m core` selects it. An essential test is always selected.
        essential: Whether its part cannot pass without it.
        excusable: Whether a ledger may loosen its threshold, or declare a miss.
        cuts: The cuts that it scores. Naming them lets tests share a pass.
        optional: Whether raising `Unsupported` skips the test.
        decimals: How many decimals `cl33 freeze` writes, if not the usual number for the unit.
        unit: Its figure's unit, so that `cl33 claims` can list the allowance without measuring.
    """
    if kind not in KINDS:
        raise AuditError(f"the claim {name}: its kind must be one of {', '.join(KINDS)}")

    def declare(test: Test) -> Test:
        function = getattr(test, "__func__", test)  # A static or a class method holds one.
        vars(function)["claim"] = declared = Claim(
            name,
            part,
            label,
            kind,
            core or bool(essential),
            bool(essential),
            excusable,
            tuple(cuts),
            optional,
            decimals,
            unit,
            statement=(inspect.getdoc(function) or "").partition("\n")[0],
            threshold=_final_threshold(function),
        )
        if code := getattr(inspect.unwrap(function), "__code__", None):
            in_file = DECLARATIONS.setdefault(Path(code.co_filename).resolve(), {})
            in_file[code.co_firstlineno, name] = declared
        else:
            raise AuditError(f"the claim {name}: @claim goes on a test function or method")
        return test

    return declare


def syntax_of(test: Callable[..., Any]) -> ast.AST:
    """Parses a test's source. One that has no file gives an empty tree."""
    with suppress(OSError, SyntaxError):
        return ast.parse(textwrap.dedent(inspect.getsource(test))).body[0]
    return ast.Pass()


def _final_threshold(test: Callable[..., Any]) -> Range | None:
    """Reads the range out of a last line such as `assert measured(ratio) >= 100`."""
    match syntax_of(test):
        case ast.FunctionDef(body=[*_, ast.Assert(ast.Compare(ast.Call(), [sign], [limit]))]):
            signs = {ast.GtE: ">=", ast.Gt: ">", ast.LtE: "<=", ast.Lt: "<", ast.Eq: "=="}
            with suppress(KeyError, ValueError, TypeError):
                return Range.compared(signs[type(sign)], float(ast.literal_eval(limit)))
    return None


def declared_by(test: object) -> Claim | None:
    return vars(test).get("claim") if inspect.isfunction(test) or inspect.ismethod(test) else None


@cache
def built_in_claims() -> dict[str, Claim]:
    """Returns the claims in `claims/` by name. Their modules load neither torch nor pytest."""
    modules = (runpy.run_path(str(path)) for path in sorted(paths.CLAIMS.rglob("test_*.py")))
    found = (declared_by(value) for module in modules for value in module.values())
    return {one.name: one for one in found if one}


def claim_or_default(name: str) -> Claim:
    """Returns a built-in claim, or else what a name alone says about a user's claim.

    A user's "control.mine" is of the kind of our "control." claims, and so for each prefix.
    """
    if known := built_in_claims().get(name):
        return known
    prefix = name.partition(".")[0] + "."
    family = [one for one in built_in_claims().values() if one.name.startswith(prefix)]
    if not family:
        return Claim(name)
    kind = family[0].kind
    return Claim(name, kind=kind, core=family[0].core, excusable=kind != "integrity")
