import json
import os
import re
import shlex
import shutil
import xml.etree.ElementTree as xml

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import audit, checkpoint_of, cl33, ledger_of, rehash

CORE = ("-m", "core", "--device=cpu")


@pytest.fixture(scope="module")
def earlier(tiny):
    return json.dumps(audit(tiny, *CORE).report)


@pytest.fixture
def baseline(earlier, tmp_path):
    (tmp_path / "baseline.json").write_text(earlier)
    return tmp_path / "baseline.json"


def gated(bundle, baseline, *arguments):
    return audit(bundle, *CORE, "--baseline", baseline, *arguments)


def regression(result, key):
    """Returns what the gate says of an entry, in its own test or, if it has none, of the run."""
    told = [row["detail"] for row in result.report["rows"] if row["key"] == key]
    told += [line for line in result.report["problems"] if f": {key}-cpu: " in line]
    return "".join(line.partition("regression: ")[2] for line in told)


def test_the_same_run_passes_with_another_batch_size_and_new_rows(mine, baseline):
    result = gated(mine, baseline, "--batch-rows=3", "-m", "")
    assert result.code == 0 and "Against baseline.json: 0 of " in result.out
    assert "eta_off-cpu: new row" in result.out and "To accept" not in result.out


def test_the_report_is_stable(mine, earlier):
    old, new = json.loads(earlier), audit(mine, *CORE).report
    assert json.dumps(old) == json.dumps(new)


def test_a_figure_that_moves_is_a_regression_even_above_its_floor(mine, baseline):
    with checkpoint_of(mine / "lm.pt") as saved:
        saved["model_state"]["readout.norm.weight"] *= 0.8
    assert cl33("freeze", mine).code == 0
    result = gated(mine, baseline)
    assert result.code == 1 and result.rows["floor"]["verdict"] == "fail"
    line = regression(result, "floor")
    assert "× → " in line and "drift tolerance" in line and "sha256 of lm.pt" in result.out


def test_what_moved_is_shown_apart_with_a_command_that_accepts_it(mine, baseline, earlier):
    with checkpoint_of(mine / "lm.pt") as saved:
        saved["model_state"]["readout.norm.weight"] *= 0.8
    assert cl33("freeze", mine).code == 0
    result = gated(mine, baseline)
    claims, _, gate = result.out.rpartition("= claims =")[2].partition("Against baseline.json: ")
    was = next(row["measured"] for row in json.loads(earlier)["rows"] if row["key"] == "native")
    cells = re.search(r"perplexity, intact +(\S+) +(\S+) +±0.1 %", gate).groups()
    assert [*map(float, cells)] == pytest.approx([was, result.rows["native"]["measured"]], 1e-3)
    assert re.search(r"was +now +allowed", gate) and "FAILED" not in claims

    command = re.search(r"To accept them: cl33 (.*)", gate)[1]
    assert cl33(*shlex.split(command)).code == 0 and gated(mine, baseline).code == 0


def test_a_folder_named_like_a_home_keeps_its_id(mine, tmp_path):
    for name in ("docs/users/ann/a.md", "home/bob/a.md"):
        (mine / name).parent.mkdir(parents=True)
        (mine / name).write_text("text")
    rehash(mine)
    selection = ("--device=cpu", "-k", "file or native")
    (path := tmp_path / "b.json").write_text(json.dumps(audit(mine, *selection).report))
    result = audit(mine, *selection, "--baseline", path)
    assert result.code == 0 and "file-docs/users/ann/a.md" in result.rows


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("swap", None, "pass → missing"),
        ("floor", {"at_least": 2}, "≥ 3× → ≥ 2×"),
        ("swap", {"at_most": 0.01}, "widened"),
        ("native", {"slack": 0.1, "reason": "r"}, "widened"),
        ("floor", {"drift": 0.5}, "drift tolerance widened"),
        ("floor", {"on_miss": "not-replicated", "reason": "r"}, "now marked not-replicated"),
        ("floor", {"at_least": 1e6, "on_miss": "inconclusive", "reason": "r"}, "→ inconclusive"),
        (
            "floor",
            {"at_least": 1e6, "on_miss": "not-replicated", "reason": "r"},
            "→ not-replicated",
        ),
        ("floor", {"claim": "bottleneck.own_switch"}, "no longer the same check"),
    ],
)
def test_a_weaker_ledger_is_a_regression(mine, baseline, key, change, words):
    with ledger_of(mine) as ledger:
        ledger["rows"][key].update(change) if change else ledger["rows"].remove(key)
    result = gated(mine, baseline, "-k", f"tiny-{key}- or tiny-ratio-")
    assert result.code == 1 and result.having("fail", "error") <= {key}
    assert words in regression(result, key)


KEYS = ["floor", "swap", "causal", "native", "ratio", "readable", "total-top1", "top1-beta"]


def without_range(entry):
    return [entry.pop(name, None) for name in ("printed", "at_least", "at_most")]


# Each of these weakens any of the entries above.
WEAKENINGS = {
    "delete": lambda ledger, key, size: ledger["rows"].remove(key),
    "wide": lambda ledger, key, size: (
        without_range(ledger["rows"][key]),
        ledger["rows"][key].update(between=[0, 1e4 * size]),
    ),
    "drift": lambda ledger, key, size: ledger["rows"][key].update(drift=size / 100),
    "excuse": lambda ledger, key, size: ledger["rows"][key].update(
        on_miss="inconclusive", reason="r"
    ),
    "other claim": lambda ledger, key, size: ledger["rows"][key].update(claim="control.uniform"),
    "fewer rows": lambda ledger, key, size: ledger["slices"][ledger["rows"][key]["slice"]].update(
        every=size + 1
    ),
    "other slice": lambda ledger, key, size: ledger["rows"][key].update(slice="sample"),
    "other checkpoint": lambda ledger, key, size: (
        ledger["checkpoints"].update(twin=dict(ledger["checkpoints"]["lm"])),
        ledger["rows"][key].update(checkpoint="twin"),
    ),
    "not core": lambda ledger, key, size: ledger["checkpoints"]["lm"].update(core=False),
}


@pytest.mark.parametrize("weakening", WEAKENINGS)
@settings(max_examples=2, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(key=st.sampled_from(KEYS), size=st.integers(1, 9))
def test_a_drawn_edit_that_weakens_a_claim_trips_the_gate(
    tiny, mine, baseline, weakening, key, size
):
    shutil.copy(tiny / "ledger.toml", mine)
    with ledger_of(mine) as ledger:
        WEAKENINGS[weakening](ledger, key, size)
    result = gated(mine, baseline, "-k", f"tiny-{key}- or tiny-ops_off-")
    if result.report is None:  # Such an entry is not even a valid one.
        result.assert_one_line(f"rows.{key}")
    else:
        assert result.code != 0 and regression(result, key)


def test_each_regression_is_one_failure_in_junit_and_in_pytests_tally(mine, baseline, tmp_path):
    with ledger_of(mine) as ledger:
        ledger["rows"].remove("causal")
        ledger["rows"]["floor"].update(at_least=2, drift=0.5)
        ledger["rows"]["native"]["printed"] = "1.0"
    result = gated(mine, baseline, "-k", "floor or native", f"--junitxml={tmp_path / 'j.xml'}")
    tests = xml.parse(tmp_path / "j.xml").iter("testcase")
    failed = {test.get("name"): test for test in tests for _ in test.iter("failure")}
    assert len(failed) == 3 and "run[causal-cpu]" in failed
    said = [one.find(".//property[@name='verdict']") for one in failed.values()]
    assert [one.get("value") for one in said if one is not None] == ["fail", "fail"]
    assert result.code == 1 and "3 failed" in result.out.splitlines()[-1]
    assert "2 tests failed, and 1 check of the whole run failed" in result.out


@pytest.mark.parametrize("selection", ["nothing_has_this_name", "file", "eta_off"])
def test_a_gate_that_compared_no_figure_fails(tiny, baseline, selection):
    result = gated(tiny, baseline, "-m", "", "-k", selection)
    assert result.code == 1 and any("compared" in line for line in result.report["problems"])


def test_the_gate_is_not_skipped_or_written_over_by_pytests_own_options(tiny, baseline, earlier):
    gated(tiny, baseline, "--collect-only").assert_one_line("--baseline needs a run")
    gated(tiny, baseline, f"--junitxml={baseline}").assert_one_line("would be overwritten")
    (link := baseline.with_name("link.md")).hardlink_to(baseline)
    gated(tiny, baseline, f"--claims-md={link}").assert_one_line("would be overwritten")
    assert baseline.read_text() == earlier


def test_a_file_dropped_from_the_manifest_is_a_regression(mine, tmp_path):
    (mine / "NOTICE").write_text("x")
    rehash(mine)
    (tmp_path / "b.json").write_text(json.dumps(audit(mine, "-k", "file or floor").report))
    (mine / "NOTICE").unlink()
    rehash(mine)
    result = audit(mine, "-k", "file or floor", "--baseline", tmp_path / "b.json")
    assert result.code == 1 and "file-NOTICE-cpu: pass → missing" in result.out


def test_rows_left_out_are_named_and_library_changes_are_told(mine, baseline):
    old = json.loads(baseline.read_text())
    old["environment"]["torch"] = "1.0"
    old["rows"].append(old["rows"][-1] | {"id": "floor-cuda", "device": "cuda"})
    baseline.write_text(json.dumps(old))
    result = gated(mine, baseline, "-k", "not swap")
    assert result.code == 0 and "not compared: swap-cpu, floor-cuda" in result.out
    assert "changed: torch: 1.0 → " in result.out


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (None, "No such file"),
        (lambda text: text[:500], "cut off"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        (lambda text: text.replace('"ledger": "tiny"', '"ledger": "other"'), "unrelated bundle"),
        (lambda text: "[]", "not a cl33 report"),
    ],
)
def test_a_bad_baseline_gets_one_line(mine, baseline, earlier, damage, cause):
    baseline.write_text(damage(earlier)) if damage else baseline.unlink()
    gated(mine, baseline).assert_one_line("baseline.json", cause)


def test_only_a_whole_run_that_passes_takes_the_baselines_place(mine, baseline, earlier):
    overwriting = (f"--claims-json={baseline}",)
    assert gated(mine, baseline, *overwriting, "-k", "floor").code == 0
    with ledger_of(mine) as ledger:
        ledger["rows"]["floor"]["at_least"] = 2
    assert gated(mine, baseline, *overwriting).code == 1 and baseline.read_text() == earlier
    with ledger_of(mine) as ledger:
        ledger["rows"]["floor"]["at_least"] = 4
    assert gated(mine, baseline, *overwriting).code == 0 and "≥ 4×" in baseline.read_text("utf-8")


def test_a_folder_whose_name_is_not_utf8_gets_its_reports(mine, tmp_path):
    folder = mine.rename(tmp_path / os.fsdecode(b"caf\xe9"))
    result = audit(folder, "-k", "file", f"--claims-md={tmp_path / 'r.md'}")
    assert result.code == 0 and "caf\\xe9" in result.report["command"]
