import os
import xml.etree.ElementTree as xml

import pytest
import torch

from cl33.runtime.subject import Subject
from tests.support import ROOT, audit, flip_a_bit, ledger_of, own_claim, rewrite, run_pytest

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def test_a_whole_run_fits_a_screen_and_counts_kinds_apart(tiny):
    result = audit(tiny, "--strict")
    assert result.code == 0 and result.report["format"] == 1
    assert "--strict" in result.report["command"]
    assert result.report["bundle"]["name"] == "tiny" and result.rows["floor"]["id"] == "floor-cpu"
    lines = result.out.splitlines()
    assert len(lines) <= 40 and max(map(len, lines[:-1])) <= 100, result.out
    assert "--bundle published" in result.out and "needs at least 3×" in result.out
    assert not any(result.rows[key]["kind"] == "control" for key in result.having("pass"))
    measurements = [row for row in result.rows.values() if row["kind"] == "measurement"]
    frozen = sum(row["basis"] == "frozen" for row in measurements)
    thresholds = sum(row["basis"] == "ours" and row["verdict"] == "pass" for row in measurements)
    assert f" {thresholds} passed" in lines[-1] and f" {frozen} unchanged" in lines[-1]
    assert [one["verdict"] for one in result.report["summary"][:2]] == ["holds", "holds"]


@pytest.mark.parametrize(
    ("change", "selection", "cause"),
    [
        ({"at_least": 1e6, "on_miss": "not-replicated", "reason": "r"}, "", "is not-replicated"),
        ({"at_least": 1e6, "on_miss": "inconclusive", "reason": "r"}, "", "is inconclusive"),
        ({"at_least": 0}, "", "Claim 1 is not settled"),
        ({}, "not card-alpha", "Claim 2 is not settled"),
    ],
)
def test_strict_fails_on_what_is_not_met_or_not_settled(mine, change, selection, cause):
    with ledger_of(mine) as ledger:
        ledger["rows"]["floor"].update(change)
    result = audit(mine, "--strict", "--device=cpu", "-m", "core", "-k", selection)
    assert result.code == 1 and not result.having("fail", "error")
    assert any(cause in problem for problem in result.report["problems"]) and cause in result.out


@needs_no_gpu
def test_cuda_rows_get_one_line_and_asking_for_cuda_is_an_error(tiny):
    result = audit(tiny, "-k", "floor or swap")
    assert result.out.count("CUDA rows were skipped") == 1 and set(result.rows) == {"floor", "swap"}
    audit(tiny, "--device", "cuda").assert_one_line("--device cuda", "no CUDA GPU")
    skipped = audit(tiny, "-k", "cuda")
    assert skipped.code != 0 and "nothing was measured" in skipped.out


def test_a_ledger_with_nothing_to_measure_does_not_exit_0(mine):
    (mine / "ledger.toml").write_text(
        '[rows.a]\nclaim = "arithmetic.sum"\ngiven = [1]\nprinted = 1'
    )
    result = audit(mine)
    assert result.code != 0 and result.report["problems"] == ["nothing was measured"]


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove])
@pytest.mark.parametrize(
    ("name", "needs_it", "does_not"),
    [
        ("lm.pt", "floor", "unigram"),
        ("probe.pt", "readable", "floor"),
        ("frozen.npy", "swap", "readable"),
    ],
)
def test_a_damaged_file_fails_by_name_and_nothing_that_needs_it_passes(
    mine, damage, name, needs_it, does_not
):
    damage(mine / name)
    result = audit(mine, "-k", f"file or finite or unigram or {needs_it} or {does_not}")
    assert result.code == 1 and result.having("fail") == {f"file-{name}"}
    assert result.rows[needs_it]["verdict"] == "error" and name in result.rows[needs_it]["detail"]
    assert result.rows[does_not]["measured"] is not None


def test_a_users_mistake_gets_one_line(mine, tmp_path):
    audit(tmp_path / "nowhere").assert_one_line("nowhere", "no such folder")
    audit(tmp_path).assert_one_line("SHA256SUMS", "missing")
    audit(mine, "--ledger", tmp_path / "x.toml").assert_one_line("x.toml", "No such file")
    audit(mine, "--device", "tpu").assert_one_line("tpu")
    audit(mine, "--claims-md", mine / "ledger.toml").assert_one_line("would overwrite")
    rewrite(mine / "ledger.toml", "at_least = 3", "atleast = 3")
    audit(mine).assert_one_line("ledger.toml", "rows.floor.atleast")


@pytest.mark.parametrize(
    ("entry", "verdict"),
    [
        ({}, "fail"),
        ({"on_miss": "not-replicated"}, "not-replicated"),
        ({"on_miss": "inconclusive", "fail_below": 2}, "inconclusive"),
        ({"on_miss": "inconclusive", "fail_below": 1e5}, "fail"),
    ],
)
def test_only_a_mark_softens_a_miss_and_the_figure_is_shown(mine, entry, verdict):
    with ledger_of(mine) as ledger:
        ledger["rows"]["floor"].update(at_least=1e6, reason="because", **entry)
    result = audit(mine, "-k", "floor")
    row = result.rows["floor"]
    assert (row["verdict"], result.code) == (verdict, int(verdict == "fail"))
    assert f"measured {row['measured']:.1f}" in row["detail"] and "below the range" in result.out
    assert "Claim 1 is not settled" in result.out.splitlines()[-2]  # after pytest's own list


def test_a_floor_inside_its_interval_is_flagged_and_few_rows_are_admitted(mine):
    with ledger_of(mine) as ledger:
        ledger["rows"]["floor"]["at_least"] = (
            0.999 * audit(mine, "-k", "floor").rows["floor"]["measured"]
        )
    result = audit(mine, "-k", "floor or Bs_alone")
    assert result.code == 0 and "lies inside the 95 % interval" in result.rows["floor"]["caution"]
    assert "too few rows" in result.rows["stream-Bs_alone"]["caution"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pass", "never called"),
        ("raise ValueError('bug')", "ValueError: bug"),
        ("raise Unsupported('no')", "no"),
        ("pytest.skip('lazy')", "lazy"),
        ("pytest.xfail('lazy')", "lazy"),
        ("expected.check(float('inf'))", "not finite"),
        ("expected.check(2); expected.check(3)", "only one figure"),
    ],
)
def test_a_mark_never_swallows_a_crash_a_skip_or_an_infinity(mine, tmp_path, body, cause):
    path = own_claim(tmp_path, mine, body, at_least=1, on_miss="inconclusive", reason="r")
    result = audit(mine, path, "-k", "thing")
    assert result.code == 1 and result.rows["thing"]["verdict"] == "error"
    assert cause in result.rows["thing"]["detail"]


def test_an_entry_without_a_test_is_a_collection_error(mine):
    rewrite(mine / "ledger.toml", "bottleneck.ratio", "bottleneck.raito")
    result = audit(mine)
    assert result.code != 0 and "rows.ratio: no test has the claim bottleneck.raito" in result.out


def test_an_interrupted_run_leaves_a_receipt_with_errors(tiny, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Subject, "bypass", interrupted)
    result = audit(tiny)
    assert result.code != 0 and "floor" in result.having("pass")
    assert {"swap", "readable"} <= result.having("error")


def test_junit_carries_the_figures(tiny, tmp_path):
    result = audit(tiny, "-k", "floor", "--device=cpu", f"--junitxml={tmp_path / 'j.xml'}")
    found = {
        one.get("name"): one.get("value") for one in xml.parse(tmp_path / "j.xml").iter("property")
    }
    assert found == {
        "verdict": "pass",
        "expected": "≥ 3×",
        "measured": repr(result.rows["floor"]["measured"]),
    }


def test_the_published_claims_are_collected_offline_with_their_figures():
    done = run_pytest(
        "claims/", "--bundle", "published", "--collect-only", "-q", HF_HUB_OFFLINE="1"
    )
    assert done.returncode == 0 and done.stdout.isascii()
    for part in (
        "0.829-cpu",
        "native-68.6-cuda",
        "270x",
        "[published-chat-frozen-at_least_100x-cpu]",
    ):
        assert part in done.stdout


def test_the_cards_own_arithmetic_holds_and_needs_no_file(tiny):
    result = audit(tiny, "--ledger=published", "-k", "arithmetic")
    assert result.code == 0 and len(result.having("pass")) == len(result.rows) > 20
    assert len(result.report["coverage"]) > 10 and "no claim was measured" in result.out
    assert "To settle it" not in result.out


def test_the_plugin_is_inert_in_another_project(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    (tmp_path / "test_a.py").write_text(
        "import sys\ndef test_a(): assert 'torch' not in sys.modules"
    )
    done = run_pytest("--device", "tpu", cwd=tmp_path)
    assert done.returncode == 0 and "cl33" not in done.stdout.replace(str(ROOT), "")
