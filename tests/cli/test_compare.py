import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from cl33.api import open_bundle
from cl33.bundle.checkpoints import save_checkpoint
from tests.support import ROOT, TINY, audit, cl33, markov_rows, tiny_model


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """Checkpoints of little and of more training, a slice, and the tiny bundle's report."""
    folder = tmp_path_factory.mktemp("runs")
    shutil.copy(tiny / "frozen.npy", folder)
    for name, seed, steps in (("a", 1, 4), ("b", 2, 4), ("c", 3, 40), ("d", 4, 40)):
        save_checkpoint(folder / f"{name}.pt", tiny_model(seed, steps), TINY, steps)
    (folder / "r.json").write_text(json.dumps(audit(tiny, "-m", "core").report))
    return folder


def figure(result, claim="bottleneck.native_ppl"):
    assert result.code == 0, result.err
    (found,) = (one for one in result.json["differences"] if one["claim"] == claim)
    return found


def test_a_report_a_bundle_and_its_checkpoint_give_the_same_difference(runs, tiny):
    sources = (runs / "r.json", tiny, tiny / "lm.pt")
    results = [cl33("compare", one, runs / "a.pt", "--json") for one in sources]
    native = open_bundle(tiny).subject(slice="frozen").score().perplexity
    for found in map(figure, results):
        assert found["a_value"] == pytest.approx(native) and found["verdict"] == "differs"
        assert found["difference"] == pytest.approx(found["b_value"] - native)
        assert found["interval"] == pytest.approx(figure(results[0])["interval"])
    assert "cannot speak for their designs" in results[0].json["notes"][0]


def test_two_reports_need_no_torch_and_a_model_does_not_differ_from_itself(runs):
    code = "import sys, cl33.cli; cl33.cli.app(standalone_mode=False)"
    code += "; sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", code, "compare", runs / "r.json", runs / "r.json", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout)
    assert len(found["differences"]) == 9
    assert {(one["difference"], one["verdict"]) for one in found["differences"]} == {
        (0, "cannot tell")
    }


def test_named_groups_cover_their_seeds_and_names_stay_text(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(runs)
    outputs = ("--md", tmp_path / "c.md", "--html", tmp_path / "c.html")
    result = cl33("compare", "<b>|=a.pt,b.pt", "long=c.pt", "long=d.pt", "--json", *outputs)
    assert [len(group["runs"]) for group in result.json["groups"]] == [2, 2]
    assert figure(result)["interval"][1] < 0 and not result.json["notes"]
    assert all("<b>" not in path.read_text("utf-8") for path in tmp_path.iterdir())
    cl33("compare", "x=a.pt,./a.pt", "y=c.pt").assert_one_line("has the weights of a.pt")


def test_the_checkpoints_of_one_training_are_drawn_against_the_step(runs, tmp_path):
    for name, step in (("c", 40), ("a", 4)):
        shutil.copy(runs / f"{name}.pt", tmp_path / f"ckpt_{step}.pt")
    result = cl33("compare", *tmp_path.iterdir(), "--slice", runs / "frozen.npy", "--json")
    first, last = result.json["steps"]
    assert (first["step"], last["step"], len(last["figures"])) == (4, 40, 3)
    assert figure(result)["b_value"] == pytest.approx(last["figures"]["perplexity"])


def test_different_slices_are_refused(runs, tmp_path):
    shutil.copy(runs / "a.pt", tmp_path)
    cl33("compare", runs / "r.json", tmp_path / "a.pt").assert_one_line("no slices", "--slice")
    np.save(tmp_path / "frozen.npy", markov_rows(10, 33, 5))
    cl33("compare", runs / "r.json", tmp_path / "a.pt").assert_one_line("different slices")


def test_a_report_without_sums_gives_figures_and_no_interval():
    old = ROOT / "tests" / "released" / "report-0.2.0.json"
    result = cl33("compare", old, old, "--json")
    assert figure(result)["interval"] is None and "audit it again" in result.json["notes"][-1]


def test_mistakes_get_one_line_and_lose_nothing(runs):
    report = runs / "r.json"
    cl33("compare", report).assert_one_line("at least two")
    cl33("compare", report, runs / "absent").assert_one_line("absent: no such")
    cl33("compare", report, runs / "frozen.npy").assert_one_line("frozen.npy")
    cl33("compare", report, report, "--md", report).assert_one_line("would be overwritten")
