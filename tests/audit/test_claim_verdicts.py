"""The rule that gives each claim one verdict, through `cl33 report` and `cl33 audit`."""

import math

import pytest

from cl33.errors import AuditError, Unsupported
from tests.report.stored import edited, published, shown, verdicts
from tests.support import audit, ledger_of, own_claim

PASS, FAIL, OPEN = "holds", "does not hold", "not settled"
CRASH = AuditError("the Hub refused access")


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ({}, (PASS, PASS, PASS)),
        ({"chat-frozen": 99.9}, (FAIL, PASS, PASS)),
        ({"chat-frozen-native": 70}, (FAIL, PASS, PASS)),
        ({"prose-swap": 2e-4}, (FAIL, PASS, PASS)),
        ({"chat-frozen": CRASH, "chat-causal": 1}, (FAIL, PASS, PASS)),
        ({"chat-causal": CRASH}, (OPEN, PASS, PASS)),
        ({"chat-causal": math.nan}, (OPEN, PASS, PASS)),
        ({"chat-frozen": math.inf}, (OPEN, PASS, PASS)),
        ({"prose-wikitext": 90}, (OPEN, PASS, PASS)),  # The card calls this figure approximate.
        ({"prose-wikitext": 9}, (FAIL, PASS, PASS)),
        ({"chat-own_switch": Unsupported("it has no switch")}, (PASS, PASS, PASS)),
        ({"chat-finite": 1}, (OPEN, OPEN, OPEN)),
        ({"frozen-ids": 3}, (OPEN, PASS, OPEN)),
        ({"file-LICENSE": 1}, (PASS, PASS, PASS)),
        ({"total-top1": 0.842}, (PASS, FAIL, PASS)),
        ({"readable": 0.79}, (PASS, FAIL, PASS)),
        ({"card-dclm": 0.002}, (PASS, FAIL, PASS)),
        ({"chat-scan_pinned": 1.5}, (PASS, PASS, OPEN)),
        ({"chat-eta_off": Unsupported("no attention was found")}, (PASS, PASS, OPEN)),
        ({"author-ratio": 3}, (PASS, PASS, PASS)),
        # A ledger that leaves out an essential test settles nothing.
        ({"chat-causal": None}, (OPEN, PASS, PASS)),
        ({"prose-wikitext": None}, (OPEN, PASS, PASS)),
        ({"readable": None}, (PASS, OPEN, PASS)),
        ({"record_only": None}, (PASS, OPEN, PASS)),
        # No checkpoint has all three essential tests on one slice.
        ({"chat-swap": None}, (OPEN, PASS, PASS)),
    ],
)
def test_the_rule(tmp_path, figures, expected):
    result = shown(published(**figures), tmp_path)
    assert tuple(verdicts(result).values()) == expected
    assert all(one["caveats"] for one in result.report["summary"] if one["verdict"] == OPEN)
    assert not any(one["known"] for one in result.report["summary"])


def test_a_stored_summary_is_never_believed(tmp_path):
    forged = [{"claim": "Claim 1", "statement": "", "verdict": PASS, "rows": []}]
    report = published(**{"chat-swap": 1}) | {"summary": forged}
    assert verdicts(shown(report, tmp_path))["Claim 1"] == FAIL


@pytest.mark.parametrize(("core", "verdict"), [(True, OPEN), (False, PASS)])
def test_a_selection_may_leave_out_only_what_is_not_core(tmp_path, core, verdict):
    omitted = {"key": "chat-frozen-ratio", "claim": "bottleneck.ratio", "part": "Claim 1"}
    report = published(**{omitted["key"]: None}) | {"omitted": [omitted | {"core": core}]}
    result = shown(report, tmp_path)
    assert verdicts(result)["Claim 1"] == verdict and "not selected" in result.out


def test_a_failed_download_accuses_nobody(tmp_path):
    keys = [row["key"] for row in published()["rows"] if row["kind"] != "arithmetic"]
    report = published(**dict.fromkeys(set(keys) - {"file-LICENSE"}, CRASH))
    report["bundle"]["unchecked"] = ["a", "b"]
    result = shown(report, tmp_path)
    assert set(verdicts(result).values()) == {OPEN}
    assert "could not measure" in result.out.splitlines()[-1] and "failed" not in result.out
    assert "Files: 1 of 1 intact, 2 not checked." in result.out and ": 0 of" not in result.out


def test_a_model_of_which_the_claims_are_true_passes_even_under_strict(sound):
    result = audit(sound, "--strict")
    assert result.code == 0 and not result.having("not-replicated"), result.out
    assert list(verdicts(result).values()) == [PASS, PASS, "reported"]


def test_a_lowered_threshold_makes_an_xfail_and_never_passes_the_claim(tiny):
    result = audit(tiny, "--device=cpu", "-m", "core", "-v")
    assert result.code == 0 and result.rows["readable"]["verdict"] == "not-replicated"
    second = result.report["summary"][1]
    assert (second["verdict"], second["known"]) == (FAIL, True) and "FAIL (known)" in result.out
    assert "0_8[tiny-readable-but_the_ledger_asks_at_least_0.5-cpu] XFAIL" in result.out
    assert "at least 0.8; ledger: at least 0.5" in result.out


@pytest.mark.parametrize("stated", [{"at_most": 0.999}, {"between": [0, 0.999]}])
def test_a_ledgers_own_range_cannot_stand_in_for_the_claims_threshold(mine, stated):
    with ledger_of(mine) as ledger:
        del ledger["rows"]["readable"]
        ledger["rows"]["total-top1"] = {
            "claim": "transcript.total_top1",
            "checkpoint": "lm",
            "slice": "heldout",
        } | stated
    result = audit(mine, "--device=cpu", "claims/test_transcript.py")
    assert result.rows["total-top1"]["measured"] < 0.8 and result.code == 0
    assert verdicts(result)["Claim 2"] == FAIL


def test_a_selection_prints_nothing_else_and_settles_nothing(sound):
    result = audit(sound, "--studies", "-k", "floor or unigram")
    assert verdicts(result) == {"Claim 1": OPEN, "Claim 2": OPEN} and result.code == 0
    assert "NOT SETTLED" in result.out and "not shown: no token gets around them" in result.out
    assert f"{result.rows['unigram']['measured']:.2f}" in result.out
    for absent in ("Claim 2", "§", "For scale", "Not testable", "Files", "PASS"):
        assert absent not in result.out


def test_a_users_claim_gets_a_verdict_of_its_own(mine, tmp_path):
    own_claim(tmp_path, mine, "assert 0.5 == expected", at_most=1)
    with ledger_of(mine) as ledger:
        ledger["rows"]["other"] = {"claim": "mine.thing", "at_most": 0.1}
    result = audit(mine, tmp_path / "own", "-k", "test_thing", "-v")
    assert result.report["summary"][-1]["rows"] == ["thing-cpu", "other-cpu"]
    assert result.report["summary"][-1]["verdict"] == FAIL and result.code == 1
    assert "Claim 1" not in result.out and "To settle it" not in result.out


def test_a_check_that_cannot_fail_says_so_and_coverage_is_shown(tmp_path):
    changes = {"record_only": {"cannot_fail": True}, "chat-swap": {"covered": "all 12 rows"}}
    out = shown(edited(published(), **changes), tmp_path, "-v").out
    assert out.count(", all 12 rows") == out.count("cannot fail") == 2  # The table has it too.
