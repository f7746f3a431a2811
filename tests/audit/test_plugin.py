import json
import os
import re
import shlex
import shutil
import xml.etree.ElementTree as xml

import pytest
import torch

from cl33.runtime.subject import Subject
from tests.support import ROOT, audit, cl33, flip_a_bit, ledger_of, own_claim, rewrite, run_pytest

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def tally(result):
    """Returns the counts on pytest's last line."""
    return {word: int(n) for n, word in re.findall(r"(\d+) (\w+)", result.out.splitlines()[-1])}


def test_a_whole_run_has_a_short_summary_and_no_study(sound):
    result = audit(sound)
    assert result.code == 0 and result.report["format"] == 1
    assert result.report["bundle"]["name"] == "sound" and result.rows["floor"]["id"] == "floor-cpu"
    lines = result.out.partition("= claims =")[2].splitlines()[1:-1]
    assert len(lines) <= 25, result.out
    assert lines[0].startswith("Weights: the folder sound") and "--studies" in lines[-1]
    assert not {"control", "experiment"} & {row["kind"] for row in result.rows.values()}
    assert tally(result)["passed"] == len(result.having("pass"))


@pytest.mark.parametrize("strict", [False, True])
def test_the_terminal_junit_and_the_exit_code_agree(mine, tmp_path, strict):
    with ledger_of(mine) as ledger:
        ledger["rows"]["floor"].update(at_least=1e6, on_miss="not-replicated", reason="small")
        ledger["rows"]["eta_off"]["of"] = "no_such_cut"
        ledger["rows"]["native"]["printed"] = "1.5"
    options = [
        "--studies",
        "-k",
        "floor or swap or native or eta_off or unigram",
        *["--strict"] * strict,
    ]
    result = audit(mine, "--device=cpu", f"--junitxml={tmp_path / 'j.xml'}", *options)
    counts, suite = tally(result), xml.parse(tmp_path / "j.xml").find("testsuite")
    counts.pop("deselected")
    # Under --strict the declared miss fails, and so do both claims and §3.2.
    rest = {"failed": 5} if strict else {"failed": 1, "xfailed": 1}
    assert counts == {"passed": 1, "error": 1, "skipped": 1} | rest and result.code == 1
    found = [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")]
    assert found == [sum(counts.values()), counts["failed"], 1, 2 - strict]


def test_a_failure_reads_as_pytests_own(mine):
    with ledger_of(mine) as ledger:
        ledger["rows"]["native"].update(printed="68.6", basis="paper", source="Table 2")
    out = " ".join(audit(mine, "--device=cpu", "-k", "native").out.split())
    assert "assert subject.score().perplexity == expected E AssertionError: expected 68.6" in out
    for line in ("measured: ", "expected: 68.6", "allowance: 68.54314 to 68.65686"):
        assert f"E {line}" in out
    assert "from: rows.native of the ledger (Table 2)" in out


@pytest.mark.parametrize(
    ("change", "selection", "cause"),
    [
        ({"at_least": 1e9, "on_miss": "inconclusive", "reason": "r"}, "", "Claim 1 is NOT SETTLED"),
        ({}, "not card-alpha", "Claim 2 is NOT SETTLED"),
    ],
)
def test_strict_fails_on_a_claim_that_is_not_settled(sound, tmp_path, change, selection, cause):
    with ledger_of(folder := shutil.copytree(sound, tmp_path / "copy")) as ledger:
        ledger["rows"]["floor"].update(change)
    result = audit(folder, "--strict", "--device=cpu", "-m", "core", "-k", selection)
    assert result.code == 1 and not result.having("fail", "error")
    assert result.report["problems"] == [f"--strict: {cause}"] and cause in result.out


def test_a_study_runs_when_it_is_asked_for_and_is_never_an_empty_pass(tiny, tmp_path):
    def studies(*arguments):
        out = audit(tiny, "--device=cpu", "--collect-only", "-q", *arguments).out
        return set(re.findall(r"claims/studies/.*\[tiny-(.*)-cpu\]", out))

    assert studies() == studies("-k", "not floor") == studies("-k", "cpu or test_tape") == set()
    assert studies("--studies") == studies("claims/studies") > {"unigram", "lens-stream-Bs"}
    assert (
        studies("claims/studies/test_tape.py") == studies("--studies", "-k", "test_tape") != set()
    )
    first = audit(tiny, "--device=cpu", "--studies", "-k", "unigram or floor")
    assert tally(first)["passed"] == tally(first)["skipped"] == 1
    (baseline := tmp_path / "baseline.json").write_text(json.dumps(first.report))
    gated = audit(tiny, "--device=cpu", "--baseline", baseline)
    assert [key for key, row in gated.rows.items() if row["kind"] == "control"] == ["unigram"]


@needs_no_gpu
def test_cuda_rows_get_one_line_and_asking_for_cuda_is_an_error(tiny):
    result = audit(tiny, "-k", "floor or swap")
    assert result.out.count("2 CUDA tests skipped") == 1 and set(result.rows) == {"floor", "swap"}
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
    result = audit(
        mine, "--studies", "-k", f"file or finite or unigram or {needs_it} or {does_not}"
    )
    assert result.code == 1 and result.having("fail") == {f"file-{name}"}
    assert result.rows[needs_it]["verdict"] == "error" and name in result.rows[needs_it]["detail"]
    assert result.rows[does_not]["measured"] is not None


def test_a_users_mistake_gets_one_line(mine, tmp_path):
    audit(tmp_path / "nowhere").assert_one_line("nowhere", "no such folder")
    audit(tmp_path).assert_one_line("SHA256SUMS", "missing")
    audit(mine, "--ledger", tmp_path / "x.toml").assert_one_line("x.toml", "No such file")
    audit(mine, "--device", "tpu").assert_one_line("tpu")
    audit(mine, "--claims-md", mine / "ledger.toml").assert_one_line("would be overwritten")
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


def test_a_declared_miss_is_an_xfail_and_a_known_fail(mine):
    with ledger_of(mine) as ledger:
        del ledger["rows"]["readable"]["at_least"]
        ledger["rows"]["readable"].update(on_miss="not-replicated", reason="a narrow probe")
    result = audit(mine, "--device=cpu", "-k", "readable")
    assert result.code == 0 and tally(result)["xfailed"] == 1
    assert "FAIL (known)" in result.out and "(a narrow probe)" in result.out


def test_a_floor_inside_its_interval_is_flagged_and_few_rows_are_admitted(mine):
    with ledger_of(mine) as ledger:
        ledger["rows"]["floor"]["at_least"] = (
            0.999 * audit(mine, "-k", "floor").rows["floor"]["measured"]
        )
    result = audit(mine, "--studies", "-k", "floor or Bs_alone")
    assert result.code == 0 and "lies inside the 95 % interval" in result.rows["floor"]["caution"]
    assert "too few rows" in result.rows["stream-Bs_alone"]["caution"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pass", "compared no figure"),
        ("measured(0) > 1", "`assert` it"),
        ("numpy.testing.assert_equal(1, 2)", "AssertionError"),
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
        "at_least_100x[published-chat-frozen-cpu]",
    ):
        assert part in done.stdout


def test_the_cards_own_arithmetic_holds_and_needs_no_file(tiny):
    result = audit(tiny, "--ledger=published", "-k", "arithmetic")
    assert result.code == 0 and len(result.having("pass")) == len(result.rows) > 20
    assert len(result.report["coverage"]) > 10 and "PASS" not in result.out
    assert "To settle it" not in result.out


def test_no_output_replaces_an_input_or_a_file_of_the_bundle(mine, tmp_path):
    path = own_claim(tmp_path, mine, "assert 1 == expected")
    before = {file: file.read_bytes() for file in (path, *mine.iterdir())}
    for option in ("--junitxml", "--claims-html", "--log-file"):
        for file in (path, mine / "lm.pt", mine / "SHA256SUMS"):
            audit(mine, path.parent, f"{option}={file}").assert_one_line("would be overwritten")
    assert before == {file: file.read_bytes() for file in before}


def test_the_reports_command_repeats_the_run(mine, tmp_path, monkeypatch):
    own_claim(tmp_path, mine, "assert 1 == expected", at_most=2)
    monkeypatch.chdir(tmp_path)
    first = audit(
        mine, tmp_path / "own", "--device=cpu", "--studies", "-k", "thing or unigram or swap"
    )
    words = shlex.split(first.report["command"])
    assert str(tmp_path) not in first.report["command"] and words[:2] == ["cl33", "audit"]
    assert cl33(*words[1:], "--claims-json=again.json").code == 0
    assert json.loads((tmp_path / "again.json").read_bytes())["rows"] == first.report["rows"]


def test_the_plugin_is_inert_in_another_project(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    (tmp_path / "test_a.py").write_text(
        "import sys\ndef test_a(): assert 'torch' not in sys.modules"
    )
    done = run_pytest("--device", "tpu", cwd=tmp_path)
    assert done.returncode == 0 and "cl33" not in done.stdout.replace(str(ROOT), "")
