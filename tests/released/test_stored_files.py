"""What users stored with an earlier release opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from cl33.report.files import read_report
from cl33.train.corpus import Corpus, Split
from cl33.train.recipe import read_recipe
from cl33.train.state import origin
from tests.report.stored import edited, released, shown, verdicts
from tests.support import audit, cl33

HERE = Path(__file__).parent
REPORTS = [f"report-0.{minor}.0.json" for minor in (1, 2, 3, 4)]


def holds(new, old):
    """Whether `new` has everything that `old` has."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_keeps_every_field_and_is_upgraded_once(name, tmp_path):
    stored = json.loads((HERE / name).read_text("utf-8"))
    assert holds(read_report(HERE / name).model_dump(mode="json"), stored | {"summary": []})
    first = shown(stored, tmp_path, "--claims-html", tmp_path / "page.html")
    again = shown(first.report, tmp_path)
    assert (again.report, again.out) == (first.report, first.out)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("version", "name"), [("0.2.0", "tiny"), ("0.3.0", "memories"), ("0.4.0", "chat")]
)
def test_a_bundle_passes_its_ledger_and_its_baseline(tmp_path, version, name, workers):
    folder = shutil.copytree(HERE / f"bundle-{version}", tmp_path / name)
    baseline = HERE / f"report-{version}.json"
    result = audit(folder, "--device=cpu", f"--baseline={baseline}", "-n", workers)
    assert result.code == 0 and not result.having("fail", "error"), result.out
    assert {"native", "swap", "causal", "total-top1"} <= result.having("pass")
    stored = shown(json.loads(baseline.read_bytes()), tmp_path)
    assert stored.rows.keys() <= result.rows.keys() and verdicts(stored) == verdicts(result)
    assert name != "memories" or result.rows["wedge_off"]["measured"] != 1


@pytest.mark.parametrize("name", ["chat-release", "tied-release"])
def test_an_export_passes_its_baseline_and_a_new_one_may_replace_it(tmp_path, name):
    shutil.unpack_archive(HERE / "exports-0.4.0.zip", tmp_path)
    release, baseline = tmp_path / name, tmp_path / f"{name}.json"
    result = audit(release, "--trust-code", "--device=cpu", f"--baseline={baseline}")
    assert result.code == 0 and {"native", "swap", "total-top1"} <= result.having("pass")

    (bare := tmp_path / "bare").mkdir()  # Without their code, our classes load the weights.
    for file in ("model.safetensors", "config.json", "frozen.npy"):
        shutil.copy(release / file, bare)
    options = ("--ckpt", bare / "model.safetensors", "--slice", bare / "frozen.npy", "--json")
    native = cl33("bottleneck", *options).json["native_ppl"]
    assert native == pytest.approx(result.rows["native"]["measured"], rel=1e-5)
    assert cl33("export", HERE / "bundle-0.4.0", release).code == 0 == cl33("verify", release).code


def test_a_recipe_opens_and_keeps_the_hash_that_groups_its_seeds():
    recipe, ids = read_recipe(HERE / "recipe-0.3.0.toml"), np.arange(9, dtype=np.int32)
    assert recipe.model.wedge_memory and recipe.model.tape_depth == 2
    corpus, model = Corpus({"a": Split(ids, ids, ids)}), recipe.model
    other = recipe.model_copy(update={"model": model.model_copy(update={"tape_reads": "steps"})})
    stored, changed = (origin("whole", one, corpus)["recipe_sha256"] for one in (recipe, other))
    assert stored.startswith("1733e5e2a522852d") and changed != stored


@pytest.mark.parametrize(
    ("changes", "first", "second"),
    [
        ({}, "does not hold", "holds"),
        ({"floor": {"verdict": "pass", "measured": 200}}, "holds", "holds"),
        ({"floor": {"verdict": "pass", "low": 3, "expected": "≥ 3×"}}, "does not hold", "holds"),
        ({"readable": {"verdict": "error", "measured": None}}, "does not hold", "not settled"),
        ({"card-code": {"verdict": "fail"}}, "does not hold", "does not hold"),
    ],
)
def test_an_old_report_is_judged_by_todays_rule(tmp_path, changes, first, second):
    found = verdicts(shown(edited(released(), **changes), tmp_path))
    assert (found["Claim 1"], found["Claim 2"]) == (first, second)


def test_an_old_report_shows_its_known_miss():
    out = cl33("report", HERE / "report-0.1.0.json").out
    assert "22.33×" in out and "FAIL (known)" in out and "Files: 10 of 10 intact" in out


def test_a_ledger_of_0_1_0_is_audited_as_it_was():
    options = ("--ledger", HERE / "ledger-0.1.0.toml", "--studies", "--collect-only", "-q")
    result, stored = audit("reference", *options), read_report(HERE / "report-0.1.0.json").rows
    assert result.code == 0 and result.out.count("-cpu]") == len(stored)
