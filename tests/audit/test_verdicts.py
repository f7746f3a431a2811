"""From a figure and a ledger entry to a verdict. No model runs."""

import math

import numpy as np
import pytest

from cl33.audit.assertions import Expected
from cl33.audit.cases import Case
from cl33.audit.results import result_of
from cl33.bundle.ledger import Entry
from cl33.bundle.printed import read_printed
from cl33.catalogue import claim_or_default
from cl33.errors import AuditError, IntegrityError, ManifestMismatch, UnmetAssumption, Unsupported
from cl33.measure.figure import Figure
from cl33.ranges import Range
from tests.report.stored import judged as judge

EXCUSED = {"on_miss": "not-replicated", "reason": "small"}


def case(claim="mine.thing", **entry):
    return Case("b", "key", Entry(claim=claim, **entry), claim_or_default(claim))


@pytest.mark.parametrize(
    ("entry", "figure", "verdict"),
    [
        ({}, Figure(3), "reported"),
        ({"at_least": 100}, Figure(100, "ratio"), "pass"),
        ({"at_least": 100}, Figure(99.9999, "ratio"), "fail"),
        ({"at_most": 0.3}, Figure(0.1 + 0.2), "pass"),
        ({"between": (1, 2)}, Figure(2.001), "fail"),
        ({"printed": "100.00"}, Figure(100.014, "perplexity"), "pass"),
        ({"printed": "100.00"}, Figure(100.016, "perplexity"), "fail"),
        ({"printed": "100.00"}, Figure(99.986, "ratio"), "pass"),
        ({"printed": "100.00"}, Figure(99.984, "ratio"), "fail"),
        ({"printed": "100.00"}, Figure(100.006), "fail"),
        ({"printed": "1.000"}, Figure(1.00059, "bits"), "pass"),
        ({"printed": "1.000"}, Figure(1.00061, "bits"), "fail"),
        ({"printed": "0.820"}, Figure(0.819, "rate", (0.819, 0.82)), "pass"),
        ({"at_least": 0.82}, Figure(0.819, "rate", (0.819, 0.82)), "fail"),
        ({"claim": "arithmetic.sum", "at_least": 2}, Figure(1, "number", (0, 2)), "pass"),
        ({"at_least": 100, **EXCUSED}, Figure(22), "not-replicated"),
        ({"at_least": 100, "fail_below": 22, **EXCUSED}, Figure(22), "not-replicated"),
        ({"at_least": 100, "fail_below": 23, **EXCUSED}, Figure(22), "fail"),
        ({"at_least": 100}, Figure(math.inf), "fail"),
        ({"at_least": 100, **EXCUSED}, Figure(math.nan), "error"),
        ({"printed": "1"}, Figure(1, "rate", (0, math.inf)), "fail"),
        ({}, Figure(math.nan), "error"),
    ],
)
def test_a_verdict(entry, figure, verdict):
    row = judge(case(**entry), figure)
    assert row.verdict == verdict and bool(row.detail) == (verdict not in ("pass", "reported"))


def test_a_result_carries_what_the_gate_and_the_reports_need():
    figure = Figure.pooled(np.arange(10.0), np.full(10, 10.0), "rate", (0.44, 0.46))
    figure.covered, figure.worst, figure.curve = "10 rows", "in row 3", [(1, 0.12345)]
    row = judge(case("transcript.floor", at_least=0.5, **EXCUSED), figure)
    assert row.detail == ("expected ≥ 0.5, measured 0.4500: 0.05 below the range; in row 3 (small)")
    assert (row.measured, row.low, row.high, row.unit) == (0.45, 0.5, None, "rate")
    assert (row.ties, row.drift, row.curve) == ((0.44, 0.46), 5e-4, [(1, 0.123)])
    assert (row.covered, row.part, row.cannot_fail) == ("10 rows", "Claim 2", False)
    assert row.interval[0] < 0.45 < row.interval[1] and "inside the 95 % interval" in row.caution
    above = judge(case(at_most=2, drift=0.5), Figure(4, "count"))
    assert above.detail == "expected ≤ 2, measured 4: 2 above the range"
    assert (above.high, above.drift, above.ties, above.caution) == (2, 0.5, None, "")


def test_cautions():
    wary = case(caution_above=2, reason="a jump")
    assert [judge(wary, Figure(value)).caution for value in (2, 2.1)] == ["", "a jump"]
    few, enough = (Figure.pooled(np.arange(n) / 9, np.ones(n), "rate") for n in (7, 8))
    assert "too few rows" in judge(case(), few).caution
    assert [judge(case(at_least=floor), enough).caution for floor in (0.01, 0.99)] == ["", ""]


@pytest.mark.parametrize(
    "loose", [{"at_least": 0}, {"at_most": 5}, {"printed": "3"}, {"between": (0, 1e9)}]
)
@pytest.mark.parametrize(
    ("claim", "of", "unit"),
    [
        ("bottleneck.no_bypass", None, "logits"),
        ("bottleneck.causal", None, "logits"),
        ("transcript.record_only", None, "logits"),
        ("integrity.finite", None, "count"),
        ("integrity.ids", None, "count"),
        ("integrity.slice", "repeated_rows", "count"),
    ],
)
def test_a_ledger_cannot_loosen_our_limits(claim, of, unit, loose):
    one, none = case(claim, of=of, **loose), Range.compared("==", 0) if of else None
    bad, good = (judge(one, Figure(value, unit), none) for value in (3, 0))
    assert (bad.verdict, good.verdict) == ("fail", "pass")
    assert all("cannot loosen" in row.caution and row.overruled for row in (bad, good))


def test_a_ledger_may_state_our_limit_or_a_stricter_one():
    assert judge(case("bottleneck.causal", at_most=1e-6), Figure(1e-5, "logits")).verdict == "fail"
    for entry in (case("bottleneck.causal", at_most=1e-4), case("integrity.ids", printed="0")):
        assert not judge(entry, Figure(0, "count")).caution
    assert judge(case("integrity.slice", of="rows", printed="3"), Figure(3, "count")).high == 3.5


@pytest.mark.parametrize(
    ("entry", "unit", "cannot_fail"),
    [
        ({"at_least": 0}, "rate", True),
        ({"at_most": 1}, "rate", True),
        ({"at_most": 0.99}, "rate", False),
        ({"at_least": 1e-9}, "rate", False),
        ({"at_least": 1}, "perplexity", True),
        ({"at_least": 0}, "ratio", True),
        ({"claim": "integrity.checkpoint", "at_least": 0}, "count", True),
        ({"at_least": 0}, "count", False),
        ({"at_least": 0}, "number", False),
    ],
)
def test_a_range_that_holds_every_value_is_not_a_pass(entry, unit, cannot_fail):
    row = judge(case(**entry), Figure(0.9 if unit == "rate" else 2, unit))
    assert (row.cannot_fail, row.verdict) == (cannot_fail, "reported" if cannot_fail else "pass")


def test_a_check_that_holds_by_construction_is_no_pass_but_can_still_miss():
    figures = [Figure(value, "logits") for value in (0, 1)]
    for figure in figures:
        figure.cannot_fail = "it is stateless"
    held, missed = (judge(case("transcript.record_only", at_most=1e-4), one) for one in figures)
    assert (held.verdict, held.cannot_fail) == ("reported", True) and "stateless" in held.detail
    assert (missed.verdict, missed.cannot_fail) == ("fail", False)


@pytest.mark.parametrize(
    ("claim", "error", "verdict"),
    [
        ("grid.cut", Unsupported, "unmeasured"),
        ("grid.cut", UnmetAssumption, "error"),
        ("bottleneck.floor", Unsupported, "error"),
        ("bottleneck.floor", ManifestMismatch, "error"),
        ("bottleneck.floor", IntegrityError, "error"),
        ("integrity.manifest", ManifestMismatch, "fail"),
        ("integrity.manifest", AuditError, "error"),
        ("integrity.ids", ManifestMismatch, "error"),
        ("integrity.ids", IntegrityError, "fail"),
    ],
)
def test_a_test_that_raised(claim, error, verdict):
    row = judge(case(claim, at_most=0), error("why"))
    assert (row.verdict, row.detail) == (verdict, "why")


def test_check_takes_one_figure_and_ends_the_test_on_a_miss():
    expected = Expected(case(at_most=2, of="b"))
    expected.check(2, caution="mind this")
    assert (result_of(expected).unit, result_of(expected).caution) == ("count", "mind this")
    assert expected.choose({"a": 1, "b": 2}) == 2
    with pytest.raises(AuditError, match="must be one of a"):
        expected.choose({"a": 1})
    with pytest.raises(AuditError, match="only one figure"):
        expected.check(1)
    with pytest.raises(AssertionError, match="a note"):
        Expected(case(at_most=2)).check(2.5, "a note")
    with pytest.raises(AuditError, match="needs an `of`"):
        Expected(case()).choose({})


def test_a_frozen_study_has_its_drift_tolerance_as_its_allowance():
    frozen = {"printed": "0.5000", "basis": "frozen"}
    study, measurement = case("control.majority", **frozen), case("transcript.top1", **frozen)
    assert [judge(study, Figure(x, "rate")).verdict for x in (0.5005, 0.5006)] == ["pass", "fail"]
    assert judge(measurement, Figure(0.5001, "rate")).verdict == "fail"


@pytest.mark.parametrize(
    ("text", "low", "high"),
    [
        ("236–237M", 235.5e6, 237.5e6),
        ("236M - 237M", 235.5e6, 237.5e6),
        ("900k–1.2M", 899.5e3, 1.25e6),
        ("80–90%", 0.795, 0.905),
        ("80-90 %", 0.795, 0.905),
        ("1.19–1.22×", 1.185, 1.225),
    ],
)
def test_a_scale_applies_to_both_ends_of_a_range(text, low, high):
    assert read_printed(text)[1:] == pytest.approx((low, high))


def test_a_tests_caution_does_not_hide_ours_and_the_sums_are_kept():
    expected = Expected(case(caution_above=1, reason="high"))
    expected.check(Figure.pooled(np.arange(9.0), np.ones(9), "number"), caution="odd")
    row = result_of(expected)
    assert row.caution == "odd; high" and row.by_row.sums == [*range(9)]
