import json

import pytest

from cl33.report.gate import compare
from cl33.report.schema import Report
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


def test_the_same_run_passes_with_another_batch_size_and_new_rows(mine, baseline):
    result = gated(mine, baseline, "--batch-rows=3", "-m", "")
    assert (
        result.code == 0 and "0 regressions" in result.out and "eta_off-cpu: new row" in result.out
    )


def test_the_report_is_stable(mine, earlier):
    old, new = json.loads(earlier), audit(mine, *CORE).report
    assert json.dumps(old) == json.dumps(new)


def test_a_figure_that_moves_is_a_regression_even_above_its_floor(mine, baseline):
    with checkpoint_of(mine / "lm.pt") as saved:
        saved["model_state"]["readout.norm.weight"] *= 0.8
    assert cl33("freeze", mine).code == 0
    result = gated(mine, baseline)
    assert result.code == 1 and not result.having("fail", "error")
    line = next(
        line for line in result.out.splitlines() if line.startswith("regression: floor-cpu")
    )
    assert "× → " in line and "drift tolerance" in line and "sha256 of lm.pt" in result.out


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
        ("floor", {"claim": "bottleneck.own_switch"}, "pass → unmeasured"),
    ],
)
def test_a_weaker_ledger_is_a_regression(mine, baseline, key, change, words):
    with ledger_of(mine) as ledger:
        ledger["rows"][key].update(change) if change else ledger["rows"].remove(key)
    result = gated(mine, baseline)
    assert result.code == 1 and not result.having("fail", "error")
    assert any(key in note and words in note for note in result.report["notes"])


def test_a_tolerance_that_only_grew_with_its_figure_was_not_widened(earlier):
    old, new = (Report.model_validate_json(earlier) for _ in range(2))
    before, after = (next(row for row in one.rows if row.id == "native-cpu") for one in (old, new))
    before.drift, after.drift = 0.5 * before.measured, 0.7 * before.measured
    assert "widened" in compare(old, new, set()).regressions[0]
    after.measured *= 1.4
    assert not compare(old, new, set()).regressions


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
