"""From a test's body and a ledger entry to a result. One audit runs them all, with no model."""

import json
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import audit, ledger_of

EXCUSED = {"on_miss": "not-replicated", "reason": "small"}
HEAD = """
import math, numpy as np, pytest, torch
from math import inf, nan
from pytest import approx
from cl33.api import AuditError, Figure, Unsupported, claim, measured
from cl33.errors import IntegrityError, ManifestMismatch, UnmetAssumption

def figure(value, unit="number", span=None, **notes):
    made = Figure(value, unit, span)
    vars(made).update(notes)
    return made

def rate(rows): return Figure.pooled(np.arange(rows) / 9, np.ones(rows), "rate")
"""


def results(tiny, folder, tests):
    """Each test is (its body, its entry, more arguments of @claim). Returns their rows."""
    bundle, source = shutil.copytree(tiny, folder / "bundle"), HEAD
    with ledger_of(bundle) as ledger:
        for place, (body, entry, declared) in enumerate(tests):
            ledger["rows"][f"t{place}"] = {"claim": f"mine.t{place}", **entry}
            source += f"@claim('mine.t{place}', {declared})\n"
            source += f"def test_drawn_{place}(expected, subtests):\n    {body}\n"
    (path := folder / f"test_{folder.name}.py").write_text(source, "utf-8")
    result = audit(bundle, path, "-k", "test_drawn", "-v", "--tb=no")
    outcomes = dict(re.findall(r"test_drawn_(\d+)\[.*\] ([A-Z]+)", result.out))
    places = range(len(tests))
    return [result.rows[f"t{place}"] | {"pytest": outcomes[str(place)]} for place in places]


def stated(figure, entry, verdict, declared="", **fields):
    return f"assert {figure} == expected", entry, declared, {"verdict": verdict, **fields}


def own(body, entry, verdict, declared="", **fields):
    return body, entry, declared, {"verdict": verdict, **fields}


LIMIT, INTEGRITY = "excusable=False", "kind='integrity', excusable=False"
AT_20 = "assert measured(20.0) >= 100"
CASES = [
    stated("3.0", {}, "reported"),
    stated("figure(100, 'ratio')", {"at_least": 100}, "pass"),
    stated("figure(99.9999, 'ratio')", {"at_least": 100}, "fail"),
    stated("0.1 + 0.2", {"at_most": 0.3}, "pass"),
    stated("2.001", {"between": (1, 2)}, "fail"),
    stated("figure(100.014, 'perplexity')", {"printed": "100.00"}, "pass"),
    stated("figure(100.016, 'perplexity')", {"printed": "100.00"}, "fail"),
    stated("figure(99.986, 'ratio')", {"printed": "100.00"}, "pass"),
    stated("figure(99.984, 'ratio')", {"printed": "100.00"}, "fail"),
    stated("100.006", {"printed": "100.00"}, "fail"),
    stated("figure(1.00059, 'bits')", {"printed": "1.000"}, "pass"),
    stated("figure(1.00061, 'bits')", {"printed": "1.000"}, "fail"),
    stated("figure(0.819, 'rate', (0.819, 0.82))", {"printed": "0.820"}, "pass"),
    stated("figure(0.819, 'rate', (0.819, 0.82))", {"at_least": 0.82}, "fail"),
    stated("figure(1, span=(0, 2))", {"at_least": 2}, "pass", "kind='arithmetic'"),
    stated("22.0", {"at_least": 100, **EXCUSED}, "not-replicated"),
    stated("22.0", {"at_least": 100, "fail_below": 22, **EXCUSED}, "not-replicated"),
    stated("22.0", {"at_least": 100, "fail_below": 23, **EXCUSED}, "fail"),
    stated("inf", {"at_least": 100}, "fail"),
    stated("nan", {"at_least": 100, **EXCUSED}, "error"),
    stated("figure(1, 'rate', (0, inf))", {"printed": "1"}, "fail"),
    stated("nan", {}, "error"),
    stated("3", {"printed": "3"}, "pass", INTEGRITY, high=3.5),
    # A frozen study has its drift tolerance as its allowance.
    *(
        stated(f"figure({x}, 'rate')", {"printed": "0.5000", "basis": "frozen"}, verdict, kind)
        for x, verdict, kind in [
            (0.5005, "pass", "kind='control'"),
            (0.5006, "fail", "kind='control'"),
            (0.5001, "fail", ""),
        ]
    ),
    # A result carries what the gate and the reports need.
    stated(
        "figure(0.45, 'rate', (0.44, 0.46), covered='10 rows', worst='row 3', curve=[(1, .12345)])",
        {"at_least": 0.5, **EXCUSED},
        "not-replicated",
        detail="expected ≥ 0.5, measured 0.4500: 0.05 below the range; row 3 (small)",
        **{"measured": 0.45, "low": 0.5, "high": None, "unit": "rate", "ties": [0.44, 0.46]},
        **{"drift": 5e-4, "curve": [[1, 0.123]], "covered": "10 rows"},
    ),
    stated(
        "4",
        {"at_most": 2, "drift": 0.5},
        "fail",
        **{"detail": "expected ≤ 2, measured 4: 2 above the range", "drift": 0.5, "ties": None},
    ),
    stated("2.0", {"caution_above": 2, "reason": "a jump"}, "reported", caution=""),
    stated(
        "measured(2.1, 'odd')",
{"caution_above": 2, "reason": "high"},
"reported",
caution="odd; high",
    ),
    stated("rate(7)", {}, "reported", caution="too few rows for an interval: 7, and it takes 8"),
    stated("rate(8)", {"at_least": 0.01}, "pass", caution=""),
    stated(
        "rate(8)",
{"at_least": 0.3},
"pass",
caution="the floor of 0.3 lies inside the 95 % interval",
    ),
    # A range that holds every value is no pass.
    stated("figure(0.9, 'rate')", {"at_least": 0}, "reported", cannot_fail=True),
    stated("figure(0.9, 'rate')", {"at_most": 1}, "reported", cannot_fail=True),
    stated("figure(0.9, 'rate')", {"at_most": 0.99}, "pass"),
    stated("figure(0.9, 'rate')", {"at_least": 1e-9}, "pass"),
    stated("figure(2, 'perplexity')", {"at_least": 1}, "reported", cannot_fail=True),
    stated("figure(2, 'ratio')", {"at_least": 0}, "reported", cannot_fail=True),
    stated("2", {"at_least": 0}, "reported", INTEGRITY, cannot_fail=True),
    stated("2", {"at_least": 0}, "pass"),
    stated("2.0", {"at_least": 0}, "pass"),
    own("assert measured(figure(0, cannot_fail='so')) <= 1", {}, "reported", cannot_fail=True),
    own("assert measured(figure(2, cannot_fail='so')) <= 1", {}, "fail", cannot_fail=False),
    # A ledger cannot loosen a limit, but may state it or a stricter one.
    *(
        own(f"assert measured({x}) {limit}", loose, verdict, LIMIT, overruled=text)
        for loose, text in [
            ({"at_least": 0}, "≥ 0"),
            ({"at_most": 5}, "≤ 5"),
            ({"printed": "3"}, "3"),
            ({"between": (0, 1e9)}, "0 to 1e+09"),
        ]
        for limit in ("<= 1e-4", "== 0")
        for x, verdict in [(3, "fail"), (0, "pass")]
    ),
    own("assert measured(1e-5) <= 1e-4", {"at_most": 1e-6}, "fail", LIMIT),
    own("assert measured(0.0) <= 1e-4", {"at_most": 1e-4}, "pass", LIMIT, caution=""),
    own("assert measured(0) == 0", {"printed": "0"}, "pass", LIMIT, caution=""),
    # A ledger's threshold is held against the figure after the test.
    own(AT_20, {"at_least": 3}, "not-replicated", meets_claim=False, claimed="≥ 100"),
    own(AT_20, {"at_least": 30}, "fail", meets_claim=False),
    own(AT_20, {"printed": "20.0", "basis": "frozen"}, "fail", meets_claim=False),
    own("assert measured(200.0) >= 100", {"at_least": 300}, "fail", meets_claim=None),
    own("assert measured(200.0) >= 100; assert not 1", {"at_least": 3}, "fail"),
    own("m = measured(20.0); assert m == expected; assert m >= 100", {"printed": "20"}, "fail"),
    own("m = measured(20.0); assert m >= 10; assert m == expected", {"printed": "9"}, "fail"),
    own("0.0 == expected", {"at_least": 1}, "fail"),
    # These are mistakes in the test.
    *(
        own(f"assert measured({truth})", {}, "error", raised="AuditError")
        for truth in ("1 > 2", "2 > 1", "np.float64(2) > 1", "torch.ones(()) > 0")
    ),
    own("measured(20.0) >= 100", {}, "error"),
    own("expected.check(2); expected.check(3)", {}, "error"),
    own("expected.choose({'a': 1})", {"of": "b"}, "error", raised="AuditError"),
    own("expected.choose({})", {}, "error", raised="AuditError"),
    own("expected.check(expected.choose({'b': 2}), caution='mind')", {"of": "b", "at_most": 2},
        "pass", unit="count", caution="mind"),
    own("expected.check(2.5, 'a note')", {"at_most": 2}, "fail",
        detail="expected ≤ 2, measured 2.5: 0.5 above the range; a note"),
    *(
        own(f"raise {error}('why')", {"at_most": 0}, verdict, declared, detail="why")
        for declared, error, verdict in [
            ("optional=True", "Unsupported", "unmeasured"),
            ("optional=True", "UnmetAssumption", "error"),
            ("", "Unsupported", "error"),
            ("", "ManifestMismatch", "error"),
            ("", "IntegrityError", "error"),
            (INTEGRITY, "ManifestMismatch", "error"),
            (INTEGRITY, "IntegrityError", "fail"),
        ]
    ),
    own("with subtests.test(): assert 1 > 2", {}, "fail", meets_claim=False),
    own("with subtests.test(): assert 2 > 1", {}, "pass", meets_claim=True),
    own("with subtests.test(): assert pytest.skip('no')", {}, "error"),
]  # fmt: skip
PYTEST_SAYS = {"pass": "PASSED", "fail": "FAILED", "error": "ERROR", "not-replicated": "XFAIL"}


@pytest.fixture(scope="module")
def rows(tiny, tmp_path_factory):
    return results(tiny, tmp_path_factory.mktemp("verdicts"), [case[:3] for case in CASES])


@pytest.mark.parametrize("place", range(len(CASES)))
def test_a_result(rows, place):
    row, wanted = rows[place], CASES[place][3]
    assert {name: row[name] for name in wanted} == wanted, CASES[place][:3]
    assert row["pytest"] == PYTEST_SAYS.get(row["verdict"], "SKIPPED")
    assert row["verdict"] in ("pass", "reported") or row["detail"]


NUMBERS = st.sampled_from([-1, 0, 0.1, 0.5, 1, 1.003, 100, 1e6])
SIGNS = st.sampled_from(["<", "<=", ">", ">=", "==", "!="])
COMPARISONS = st.recursive(
    st.builds("m {} {}".format, SIGNS, NUMBERS)
    | st.builds("{} {} m".format, NUMBERS, SIGNS)
    | st.builds("{} {} m {} {}".format, NUMBERS, SIGNS, SIGNS, NUMBERS)
    | st.builds("m == approx({}, rel=0.1)".format, NUMBERS)
    | st.builds("approx({}, abs=0.2) == m".format, NUMBERS)
    | st.builds("abs(m - {}) < 0.45".format, NUMBERS)
    | st.just("m"),
    lambda inner: (
        st.builds("({} and {})".format, inner, inner)
        | st.builds("({} or {})".format, inner, inner)
        | st.builds("(not {})".format, inner)
    ),
    max_leaves=4,
)


def test_any_assertion_ends_as_it_would_on_a_bare_float(tiny, tmp_path):
    drawn = []

    @settings(max_examples=200)
    @given(NUMBERS, COMPARISONS)
    def draw(value, comparison):
        drawn.append((float(value), comparison))

    draw()
    tests = [(f"m = measured({value}); assert {text}", {}, "") for value, text in drawn]
    truths = [bool(eval(text, {"m": value, "approx": pytest.approx})) for value, text in drawn]
    assert 50 < sum(truths) < 150
    for row, truth, test in zip(results(tiny, tmp_path, tests), truths, tests, strict=True):
        wanted = ("PASSED", "pass", True) if truth else ("FAILED", "fail", False)
        assert (row["pytest"], row["verdict"], row["meets_claim"]) == wanted, json.dumps(test)
