"""The rule that gives each claim one verdict, through `cl33 report` and `cl33 audit`."""

import pytest

from cl33.report.schema import Report
from cl33.report.summary import strict_problems
from tests.report.stored import edited, published, released, shown, verdicts, without
from tests.support import audit, ledger_of, own_claim

HOLDS, PARTLY, REFUTED, OPEN = "holds", "partly holds", "does not hold", "not settled"


def test_a_released_report_gets_a_summary_with_the_results_behind_it(tmp_path):
    result = shown(released(), tmp_path)
    first, second, grid = result.report["summary"][:3]
    assert (first["claim"], first["verdict"]) == ("Claim 1", PARTLY)
    assert first["rows"] == ["floor-cpu", "swap-cpu", "causal-cpu"]
    assert (second["claim"], second["verdict"]) == ("Claim 2", HOLDS)
    assert (grid["claim"], grid["verdict"]) == ("§3.2", PARTLY)
    assert all(row.startswith("paper-") for row in grid["rows"])
    assert "Own frozen figures unchanged: 15 of 15" in result.out
    assert "Files intact: 10 of 10" in result.out and "reproduces nothing" in result.out
    assert "PASS" not in result.out and "only partly hold" in result.out.splitlines()[-1]


def test_a_stored_summary_is_never_believed(tmp_path):
    forged = [{"claim": "Claim 1", "statement": "", "verdict": HOLDS, "rows": []}]
    assert verdicts(shown(released() | {"summary": forged}, tmp_path))["Claim 1"] == PARTLY


@pytest.mark.parametrize(
    ("changes", "first", "second"),
    [
        ({"floor": "pass"}, HOLDS, HOLDS),
        ({"floor": "fail"}, PARTLY, HOLDS),
        ({"floor": "inconclusive"}, OPEN, HOLDS),
        ({"floor": "unmeasured"}, OPEN, HOLDS),
        ({"floor": "pass", "swap": "fail"}, REFUTED, HOLDS),
        ({"floor": "error", "causal": "fail"}, REFUTED, HOLDS),
        ({"floor": "pass", "swap": {"verdict": "fail", "basis": "frozen"}}, REFUTED, HOLDS),
        ({"floor": "pass", "causal": "error"}, OPEN, HOLDS),
        ({"floor": "pass", "causal": {"verdict": "fail", "measured": None}}, OPEN, HOLDS),
        ({"floor": {"verdict": "pass", "basis": "frozen", "expected": "22.33"}}, OPEN, HOLDS),
        ({"floor": "pass", "native": "fail", "total-top1": "fail"}, HOLDS, HOLDS),
        ({"floor": "pass", "frozen-distinct": "fail"}, OPEN, HOLDS),
        ({"floor": "pass", "finite": "fail"}, OPEN, OPEN),
        ({"floor": "pass", "file-README.md": "fail"}, HOLDS, HOLDS),
        ({"swap": {"cannot_fail": True}, "causal": {"cannot_fail": True}}, REFUTED, HOLDS),
        ({"readable": "not-replicated"}, PARTLY, REFUTED),
        ({"readable": {"expected": "", "verdict": "reported"}}, PARTLY, OPEN),
        ({"card-code": "fail"}, PARTLY, PARTLY),
        ({"record_only": {"cannot_fail": True}}, PARTLY, HOLDS),
    ],
)
def test_the_rule_on_our_own_model(tmp_path, changes, first, second):
    result = shown(edited(released(), **changes), tmp_path)
    assert (verdicts(result)["Claim 1"], verdicts(result)["Claim 2"]) == (first, second)
    assert not result.out.splitlines()[-1].startswith("PASS")  # §3.2 still only partly holds


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (HOLDS, HOLDS, HOLDS)),
        ({"chat-frozen-native": "fail"}, (PARTLY, HOLDS, HOLDS)),
        ({"prose-wikitext": "inconclusive"}, (HOLDS, HOLDS, HOLDS)),
        ({"prose-wikitext": "error"}, (OPEN, HOLDS, HOLDS)),
        ({"prose-swap": "fail"}, (REFUTED, HOLDS, HOLDS)),
        ({"total-top1": {"verdict": "fail", "measured": 0.842}}, (HOLDS, PARTLY, HOLDS)),
        ({"total-top1": {"verdict": "fail", "measured": 0.02}}, (HOLDS, REFUTED, HOLDS)),
        ({"chat-scan_pinned": "inconclusive"}, (HOLDS, HOLDS, OPEN)),
        ({"chat-eta_off": "unmeasured"}, (HOLDS, HOLDS, OPEN)),
        ({"author-ratio": "inconclusive"}, (HOLDS, HOLDS, HOLDS)),
    ],
)
def test_the_rule_on_the_published_release(tmp_path, changes, expected):
    result = shown(edited(published(), **changes), tmp_path)
    assert tuple(verdicts(result).values())[:3] == expected
    last = result.out.splitlines()[-1]
    assert last.startswith("PASS: Claim 1") == (expected == (HOLDS,) * 3)
    assert ("with a caveat" in last) == (changes == {"prose-wikitext": "inconclusive"})
    assert bool(strict_problems(Report.model_validate(result.report))) == any(
        change in ("inconclusive", "unmeasured", "error") for change in map(str, changes.values())
    )


@pytest.mark.parametrize(
    ("key", "claim"),
    [("floor", "Claim 1"), ("swap", "Claim 1"), ("causal", "Claim 1"), ("readable", "Claim 2")],
)
def test_a_ledger_that_leaves_out_an_essential_check_settles_nothing(tmp_path, key, claim):
    result = shown(without(edited(released(), floor="pass"), key), tmp_path)
    assert verdicts(result)[claim] == OPEN and f"{claim} is not settled" in result.out
    assert "not tested: whether " in result.out


def test_checks_on_different_checkpoints_do_not_add_up(tmp_path):
    report = without(published(), "chat-swap", "prose-wikitext")
    assert verdicts(shown(report, tmp_path))["Claim 1"] == OPEN


@pytest.mark.parametrize(("core", "verdict"), [(True, OPEN), (False, HOLDS)])
def test_a_selection_may_leave_out_only_what_is_not_core(tmp_path, core, verdict):
    omitted = {"key": "chat-frozen-ratio", "claim": "bottleneck.ratio", "part": "Claim 1"}
    report = without(published(), omitted["key"]) | {"omitted": [omitted | {"core": core}]}
    result = shown(report, tmp_path)
    assert verdicts(result)["Claim 1"] == verdict and "not selected" in result.out


def test_a_check_that_cannot_fail_is_no_yes_and_coverage_is_shown(tmp_path):
    report = edited(released(), record_only={"cannot_fail": True}, swap={"covered": "all 12 rows"})
    lines = shown(report, tmp_path, "-v").out.splitlines()
    assert sum("on all 12 rows" in line for line in lines) == 2  # in the table and the summary
    assert "cannot fail" in next(line for line in lines if " record_only " in line)
    assert "yes" not in next(line for line in lines if "not counted as a pass" in line)


@pytest.mark.parametrize("ratio", [22.3, 437])
def test_a_pass_that_needs_a_lowered_floor_says_so(tmp_path, ratio):
    floor = {"verdict": "pass", "expected": "≥ 3×", "low": 3, "measured": ratio}
    result = shown(edited(released(), floor=floor), tmp_path)
    assert verdicts(result)["Claim 1"] == HOLDS
    for words in ("lowered threshold: 3×, where ours is 100×", "Claim 1 holds with a caveat"):
        assert (words in result.out) == (ratio < 100)


def test_the_swap_test_must_have_run_on_a_slice_that_a_floor_was_met_on(tmp_path):
    def verdict(**changes):
        return verdicts(shown(edited(released(), floor="pass", **changes), tmp_path))["Claim 1"]

    assert verdict(swap={"slice": "sample"}) == OPEN
    assert verdict(causal={"slice": "sample"}) == HOLDS


def test_a_selection_prints_nothing_else_and_settles_nothing(tiny):
    result = audit(tiny, "-k", "floor or unigram")
    assert verdicts(result) == {"Claim 1": OPEN, "Claim 2": OPEN} and result.code == 0
    assert (
        "NOT SETTLED" in result.out
        and f"{result.rows['unigram']['measured']:.1f}"[:3] in result.out
    )
    for absent in ("Claim 2", "§", "Training controls", "Not testable", "Files intact", "PASS"):
        assert absent not in result.out


def test_a_users_claim_gets_a_verdict_of_its_own(mine, tmp_path):
    own_claim(tmp_path, mine, "expected.check(0.5)", at_most=1)
    with ledger_of(mine) as ledger:
        ledger["rows"]["other"] = {"claim": "mine.thing", "at_most": 0.1}
    result = audit(mine, tmp_path / "own", "-k", "test_thing", "-v")
    assert result.report["summary"][-1]["rows"] == ["thing-cpu", "other-cpu"]
    assert result.report["summary"][-1]["verdict"] == PARTLY and result.code == 1
    assert "Claim 1" not in result.out and "To settle it" not in result.out


def test_a_failed_download_accuses_nobody(tmp_path):
    report = published()
    for row in report["rows"]:
        if row["kind"] != "arithmetic":
            row |= {"verdict": "error", "measured": None, "detail": "the Hub refused access"}
    result = shown(edited(report, **{"file-LICENSE": "pass"}), tmp_path)
    assert set(list(verdicts(result).values())[:3]) == {OPEN}
    assert result.out.splitlines()[-1].startswith("NO VERDICT") and "failed" not in result.out
    assert "Files intact: 1 of 1, and 16 not checked." in result.out and ": 0 of" not in result.out
