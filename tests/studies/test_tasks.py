import json

import pytest
import tomlkit

from cl33 import paths
from cl33.bundle.manifest import sha256
from cl33.studies import task_data
from cl33.studies.task_files import TaskResults, grid_control
from tests.support import audit, cl33

MEMORIES = paths.RECIPES / "memories.toml"


def test_the_moves_do_not_commute_and_reach_every_rotation_of_the_cube():
    table, ids = task_data.next_places(), task_data.walks(50, 40, 0)
    assert table[table[0, 0], 1] != table[table[0, 1], 0]
    places, moves = (ids // 3).numpy(), (ids % 3).numpy()
    assert (table[places[:, :-1], moves[:, :-1]] == places[:, 1:]).all() and not places[:, 0].any()
    assert len(set(places.ravel())) == 24 and ids.equal(task_data.walks(50, 40, 0))


def test_each_query_has_its_pairs_value_as_the_target():
    for ids, targets in zip(
        *(part.tolist() for part in task_data.recall_rows(20, 4, 3, 0)), strict=True
    ):
        pairs = dict(zip(ids[:8:2], ids[1:8:2], strict=True))
        assert targets == [task_data.UNSCORED] * 11 + [pairs[key] for key in ids[11:]]
        assert len(pairs) == 4 and min(ids[8:11]) >= task_data.KEYS + task_data.VALUES


def test_each_id_asks_for_the_id_that_far_back():
    ids, targets = (part.tolist() for part in task_data.lookback_rows(20, 5, 0))
    for row, answers in zip(ids, targets, strict=True):
        assert answers == [task_data.UNSCORED] * 5 + [row[t - row[t] - 1] for t in range(5, 10)]


def test_a_recipe_may_have_some_of_the_tasks_but_not_none(tmp_path):
    recipe, path = tomlkit.parse(MEMORIES.read_text("utf-8")), tmp_path / "r.toml"
    del recipe["recall"]
    recipe["seeds"] = 1
    recipe["lookback"].update(steps=2, rows=2, test_rows=2)
    path.write_text(tomlkit.dumps(recipe))
    command = ("tasks", tmp_path / "r.json", "--recipe", path, "--work", tmp_path / "work")
    assert cl33(*command).code == 0
    found = TaskResults.model_validate_json((tmp_path / "r.json").read_bytes())
    assert list(found.lookback["tape"].runs[0].accuracy_when_cut) == ["tape_off"]
    refused = cl33(*command, "--save", tmp_path / "b")
    assert refused.code and "--save has nothing to keep" in refused.err
    path.write_text("seeds = 1")
    refused = cl33(*command)
    assert refused.code and "r.toml: it has no [navigation], [recall] or" in refused.err


def test_one_command_runs_both_tasks_and_again_trains_nothing(tmp_path):
    recipe = tomlkit.parse(paths.TASK_RECIPE.read_text("utf-8"))
    recipe["seeds"] = 1
    for task in ("navigation", "recall"):
        recipe[task].update(steps=2, rows=2, test_rows=2)
    (tmp_path / "r.toml").write_text(tomlkit.dumps(recipe))
    options = (
        "--recipe",
        tmp_path / "r.toml",
        "--work",
        tmp_path / "work",
        "--save",
        tmp_path / "b",
    )
    found, states = [], []
    for _ in range(2):
        assert cl33("tasks", tmp_path / "r.json", *options).code == 0
        found.append(json.loads((tmp_path / "r.json").read_text()))
        states.append({path: path.stat().st_mtime_ns for path in (tmp_path / "work").glob("*.pt")})
    assert found[0] == found[1] and states[0] == states[1] and len(states[0]) == 7
    assert list(found[0]["recall"]["wedge"]["runs"][0]["accuracy_when_cut"]) == ["wedge_off"]
    assert (tmp_path / "b" / "lm.pt").exists()


@pytest.mark.parametrize("recipe", [paths.TASK_RECIPE, MEMORIES], ids=["tasks", "memories"])
def test_the_recorded_results_are_those_of_the_committed_recipe(recipe):
    recorded = TaskResults.model_validate_json(recipe.with_suffix(".json").read_bytes())
    assert recorded.recipe_sha256 == sha256(recipe), "run cl33 tasks again"
    tasks = (recorded.navigation, recorded.recall, recorded.lookback)
    assert {len(model.runs) for task in tasks for model in task.values()} == {3}


@pytest.mark.parametrize(
    ("task", "memory", "case"), [("recall", "wedge", "8,8"), ("lookback", "tape", "16")]
)
def test_each_memory_solves_its_task_and_its_cut_leaves_no_more_than_no_memory(task, memory, case):
    recorded = TaskResults.model_validate_json(MEMORIES.with_suffix(".json").read_bytes())
    models = getattr(recorded, task)
    without = max(run.accuracy[case] for run in models["neither"].runs)
    for run in models[memory].runs:
        assert run.accuracy_when_cut[f"{memory}_off"] <= without < 0.9 <= run.accuracy[case]


def test_the_grid_tells_when_a_scan_matters():
    result = audit(paths.REFERENCE.with_name("navigation"), "--device=cpu", "--studies")
    assert result.code == 0 and result.having("pass") >= {"swap", "causal"}
    assert result.rows["native"]["measured"] < 3.2  # The next move alone is chance.
    for cut, recorded in grid_control().items():
        assert result.rows[cut]["measured"] == pytest.approx(recorded, rel=1e-3)
    assert min(result.rows[cut]["measured"] for cut in ("scan_pinned", "scan_shuffled")) > 10
