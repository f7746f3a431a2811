"""The gate's rules, on reports of one result. No model runs."""

import pytest

from cl33.errors import AuditError
from cl33.report.files import write_report
from cl33.report.gate import compare, read_baseline
from cl33.report.schema import BundleFacts, Report, Row, SliceFacts

ROW = {
    "id": "floor-cpu", "claim": "bottleneck.floor", "verdict": "pass", "measured": 200.0,
    "expected": "≥ 100×", "low": 100.0, "unit": "ratio", "drift": 0.2, "checkpoint": "lm",
    "key": "floor", "slice": "frozen", "statement": "It holds.", "core": True,
}  # fmt: skip
CORE = {"floor": True}
MISSED = {"verdict": "not-replicated", "on_miss": "not-replicated", "fail_below": 10}


def report(*rows, files=(), ids="a" * 64, length=33, **fields):
    facts = SliceFacts(rows=330 // length, length=length, sha256=ids, protocol="")
    return Report(
        bundle=BundleFacts(name="b", files={"lm.pt": "1", "frozen.npy": "1"} | dict(files)),
        rows=[Row(**ROW | row) for row in rows],
        slices={"frozen": facts, "renamed": facts},
        **fields,
    )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ({}, {"claim": "bottleneck.ratio"}, "claim bottleneck.floor → bottleneck.ratio"),
        ({}, {"checkpoint": "other"}, "checkpoint lm → other"),
        ({}, {"of": "x"}, "of None → x"),
        ({}, {"slice": "unread"}, "slice frozen → unread"),
        ({}, {"verdict": "fail"}, "pass → fail"),
        ({}, {"verdict": "reported", "cannot_fail": True, "low": 0}, "range widened"),
        ({}, {"verdict": "reported"}, "pass → reported"),
        ({"verdict": "reported"}, {"verdict": "unmeasured", "measured": None}, "→ unmeasured"),
        ({"verdict": "fail"}, MISSED, "was fail, and is now marked not-replicated"),
        (MISSED, MISSED | {"on_miss": "inconclusive"}, "now marked inconclusive"),
        (MISSED, MISSED | {"fail_below": 9}, "fail_below lowered: 10.0 → 9.0"),
        (MISSED, MISSED | {"fail_below": None}, "fail_below lowered"),
        ({}, {"measured": 200.21}, "200.0× → 200.2×: moved by +0.21"),
        ({}, {"measured": 199.79, "drift": 5}, "over its drift tolerance of 0.2"),
        ({"drift": 5}, {"measured": 199.79}, "over its drift tolerance of 0.2"),
        ({}, {"drift": 0.22}, "drift tolerance widened: 0.2 → 0.22"),
        ({"measured": 0, "drift": 0}, {"measured": 0, "drift": 1e-6}, "tolerance widened"),
        ({"unit": "bits", "drift": 99}, {"unit": "bits", "measured": 290, "drift": 120}, "widened"),
        ({}, {"low": 99.99, "expected": "≥ 99.99×"}, "moved: ≥ 100× → ≥ 99.99×"),
        ({}, {"low": None, "expected": ""}, "≥ 100× → none"),
        ({"high": 300}, {"high": 301}, "range widened"),
        ({}, {"overruled": "≥ 0"}, "past our limit: ≥ 100× → ≥ 0"),
        ({"caution_above": 2}, {"caution_above": 3}, "caution_above raised"),
        ({"basis": "paper"}, {"basis": "ours"}, "basis paper → ours"),
        ({}, {"basis": "frozen"}, "basis ours → frozen"),
        ({"kind": "arithmetic", "ties": (199, 201)}, {"ties": (198, 201)}, "fewer digits"),
    ],
)
def test_a_regression(old, new, words):
    (line,) = compare(report(old), report(new), CORE).regressions.values()
    assert words in line


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ({}, {"measured": 200.19}, None),
        ({}, {"measured": 201, "ties": (200.1, 201)}, None),
        ({"ties": (199, 200)}, {"measured": 198.9}, None),
        ({}, {"slice": "renamed", "drift": 0.205}, None),
        ({"drift": 99}, {"measured": 290, "drift": 140}, None),
        ({"drift": 99}, {"measured": 150, "drift": 99}, None),
        ({}, {"low": 100 - 1e-10, "basis": "paper", "caution_above": 1}, None),
        ({"overruled": "≥ 0"}, {"overruled": "≥ 0"}, None),
        ({"high": 300}, {"low": 101, "high": 299, "expected": "x"}, "expected ≥ 100× → x"),
        (MISSED, MISSED | {"fail_below": 11}, None),
        (MISSED, {}, "not-replicated → pass"),
        ({}, {"verdict": "reported", "cannot_fail": True}, "pass → reported"),
        ({"verdict": "unmeasured", "measured": None}, {}, "unmeasured → pass"),
    ],
)
def test_no_regression(old, new, change):
    result = compare(report(old), report(new), CORE)
    assert not result.regressions and result.changes == ([f"floor-cpu: {change}"] if change else [])


@pytest.mark.parametrize("other", [{"ids": "b" * 64}, {"length": 66}])
def test_a_slice_is_known_by_its_ids_and_not_by_its_name(other):
    (line,) = compare(report({}), report({}, **other), CORE).regressions.values()
    assert "its slice has other ids: 10 × 33 ids, aaaaaaaaaaaa → " in line


def test_only_figures_measured_twice_count_as_compared():
    rows = [{}, {"id": "a-cpu"}, {"id": "b-cpu", "kind": "integrity"}]
    rows += [{"id": "c-cpu", "verdict": "unmeasured", "measured": None}]
    result = compare(report(*rows), report(*rows[:3], {"id": "c-cpu"}, {"id": "d-cpu"}), {})
    assert result.compared == 2 and result.changes[-1] == "d-cpu: new row"


def test_a_result_that_is_absent():
    def absent(row, core, name="b"):
        (old := report(row)).bundle.name = name
        result = compare(old, report(), core)
        return [*result.regressions.values()], result.not_compared

    assert absent({}, CORE) == absent({"core": False}, {"floor": False}) == ([], ["floor-cpu"])
    assert absent({}, {}) == (["pass → missing from the ledger"], [])
    assert absent({"verdict": "error", "measured": None}, {})[0]
    assert not absent({"verdict": "unmeasured", "measured": None}, {})[0]
    assert absent({}, {"floor": False})[0] == ["no longer part of the core audit"]
    assert absent({"basis": "paper"}, {})[0] and absent({}, {}, "reference")[0]
    assert not absent({"basis": "paper"}, {}, "reference")[0]


def test_other_weights_are_named_and_another_model_gets_one_line():
    old, moved = report({}, {"id": "a-cpu"}), [{"measured": 5}, {"id": "a-cpu", "measured": 6}]
    result = compare(old, report(*moved, files={"lm.pt": "2"}), {})
    assert len(result.regressions) == 2
    assert result.changes == [
        "the weights differ from the baseline's (lm.pt)",
        "sha256 of lm.pt: 1 → 2",
    ]
    both = {"lm.pt": "2", "frozen.npy": "2"}
    result = compare(old, report(*moved, files=both), {})
    assert (len(result.regressions), result.changes, result.compared) == (1, [], 2)
    assert result.regressions["another model"].startswith("the weights differ")
    assert not compare(old, report({}, {"id": "a-cpu"}, files=both), {}).regressions


@pytest.mark.parametrize(
    "row", [{"caution_above": 2}, {"kind": "arithmetic"}, {"kind": "arithmetic", "ties": (1, 2)}]
)
def test_an_unchanged_entry_is_no_regression_whatever_else_either_run_read(row):
    old = report(row, files={"old.pt": "1"}, environment={"a": "1"})
    new = report(row, files={"new.pt": "1"}, environment={"b": "1"})
    found = compare(old, new, CORE)
    assert (found.regressions, found.changes) == ({}, [])


def test_terms_that_were_exact_may_not_become_rounded():
    old, new = (report({"kind": "arithmetic", "ties": ties}) for ties in (None, (199.9, 200.1)))
    assert "fewer digits" in compare(old, new, CORE).regressions["floor-cpu"]


def test_only_a_report_of_this_ledger_with_a_figure_is_a_baseline(tmp_path):
    write_report(report({}), path := tmp_path / "b.json")
    assert read_baseline(path, "unnamed") == report({})
    with pytest.raises(AuditError, match="unrelated bundle"):
        read_baseline(path, "other")
    write_report(report({"measured": None}), path)
    with pytest.raises(AuditError, match="no measured figure"):
        read_baseline(path, "unnamed")
