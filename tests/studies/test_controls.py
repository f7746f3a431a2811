import json

import pytest
import torch

from cl33 import paths
from cl33.bundle.files import read_toml
from cl33.bundle.manifest import sha256
from cl33.models import designs
from cl33.oplm import readout
from cl33.report.controls import blocks, for_scale
from cl33.report.schema import BundleFacts, Report
from cl33.report.training_results import TrainingControls, recorded_controls
from cl33.train.recipe import ControlsRecipe
from tests.support import TINY, audit, cl33, markov_rows

IDS = torch.from_numpy(markov_rows(2, 12, 0))


def built(design, attention="states"):
    torch.manual_seed(0)
    return designs.build(design, TINY.model_copy(update={"attention": attention})).eval()


def moved(model, stream, position):
    """At which positions the logits move when one position of one stream does."""

    def edit(record):
        changed = getattr(record, stream).clone()
        changed[:, position] += 0.5
        return record._replace(**{stream: changed})

    return ((model(IDS, edit) - model(IDS)).abs().amax((0, 2)) > 1e-5).nonzero()[:, 0].tolist()


def test_with_an_identity_scan_an_operator_reaches_only_its_own_position():
    assert moved(built("identity_scan"), "Bs", 4) == [4]
    assert moved(built("whole"), "Bs", 4) == moved(built("no_tower"), "Bs", 4) == [*range(4, 12)]


def test_with_no_tower_operators_act_through_the_scan_alone(monkeypatch):
    def still(rotors, start, restarts):
        return start.expand(*rotors.shape[:2], -1, -1)

    monkeypatch.setattr(readout, "scan", still)
    assert moved(built("no_tower"), "Bs", 4) == moved(built("no_tower", "record"), "Bs", 4) == []


def test_attention_over_the_record_works_without_the_scan():
    model = built("identity_scan", "record")
    assert moved(model, "Bq", 4) == [4]
    assert moved(model, "Bk", 4) == moved(model, "Bs", 4) == [*range(4, 12)]


def test_the_designs_start_from_one_emitter_and_the_transformer_is_matched():
    for design in ("no_tower", "identity_scan"):
        assert built(design).emit(IDS).Bs.equal(built("whole").emit(IDS).Bs)
    shape = read_toml(paths.CONTROLS_RECIPE, ControlsRecipe).model
    with torch.device("meta"):
        whole, plain = (
            designs.count_parameters(designs.build(d, shape)) for d in ("whole", "plain")
        )
    assert plain == pytest.approx(whole, rel=1e-4)


def test_the_recorded_results_are_those_of_the_whole_committed_recipe():
    recorded, recipe = recorded_controls(), read_toml(paths.CONTROLS_RECIPE, ControlsRecipe)
    assert recorded.recipe_sha256 == sha256(paths.CONTROLS_RECIPE), "run cl33 controls again"
    assert {name: one.design for name, one in recorded.controls.items()} == recipe.designs
    assert all([run.seed for run in one.runs] == [0, 1, 2] for one in recorded.controls.values())


def test_ratios_pair_the_runs_of_one_seed():
    def control(design, perplexities):
        runs = [{"seed": s, "perplexity": p, "minutes": 0} for s, p in perplexities.items()]
        return {"design": design, "parameters": 1, "runs": runs}

    about = dict.fromkeys(("recipe_sha256", "training_text_sha256", "torch", "device"), "")
    controls = {"a": control("whole", {0: 10, 1: 20}), "b": control("plain", {1: 10, 0: 10})}
    recorded = TrainingControls(**about, training_tokens=1, heldout_tokens=1, controls=controls)
    assert [line[2:] for line in blocks(recorded)[1].rows] == [
        ("15.0 (10.0 to 20.0)", "-"),
        ("10.0 (10.0 to 10.0)", "0.750× (0.500 to 1.000)"),
    ]
    report = Report(bundle=BundleFacts(name="b"), rows=[], training_controls=recorded)
    assert not for_scale(report, "Claim 1")  # Older results hold neither cut.
    for run, zeroed in zip(recorded.controls["a"].runs, (900, 700), strict=True):
        run.ops_off_perplexity, run.mean_ablated_perplexity = zeroed, 160
    assert "zeroing Bs cost 35× to 90×" in for_scale(report, "Claim 1")
    assert "by its mean cost 8× to 16×" in for_scale(report, "Claim 1")


RECIPE = """
seeds = 2
heldout_rows = 2
sources = [{ name = "text", folder = "text" }]
designs = { R0 = "whole", R1 = "no_tower", R2 = "identity_scan", plain = "plain" }
model = { context = 8, blocks = 1, width = 8, layers = 1, heads = 1, mlp_width = 8, features = 8 }
lm = { phases = [{ steps = 2, rows = 2, context = 8, negatives = 8 }] }
"""


def test_one_command_trains_every_design_from_every_seed(tokenizer, tmp_path):
    (tmp_path / "text").mkdir()
    for number in range(10):
        (tmp_path / "text" / f"{number}.txt").write_text(f"Page {number} of a book. " * 20)
    (tmp_path / "r.toml").write_text(RECIPE)
    options = ("--recipe", tmp_path / "r.toml", "--work", tmp_path / "work")
    options += ("--save", tmp_path / "runs")
    cl33("controls", tmp_path / "r.toml", *options).assert_one_line("JSON file")
    assert cl33("controls", tmp_path / "out.json", *options).code == 0
    found = json.loads((tmp_path / "out.json").read_text())
    runs = [run for control in found["controls"].values() for run in control["runs"]]
    assert len({run["perplexity"] for run in runs}) == 8 and found["training_tokens"] == 32
    assert sum(run["scan_pinned_perplexity"] is not None for run in runs) == 2
    for cut in ("ops_off_perplexity", "mean_ablated_perplexity"):
        assert [run[cut] is not None for run in runs] == [True] * 6 + [False] * 2

    for name in ("R1", "R2", "plain"):
        folder = tmp_path / "runs" / f"{name}-seed1"
        assert cl33("freeze", folder).code == 0
        rows = audit(folder, "--device=cpu", "-m", "core").rows
        native = found["controls"][name]["runs"][1]["perplexity"]
        assert rows["native"]["measured"] == pytest.approx(native, rel=1e-5)
        assert rows["swap"]["verdict"] == "pass"

    (tmp_path / "runs" / "R0-seed0" / "lm.pt").write_text("somebody's only copy")
    cl33("controls", tmp_path / "out.json", *options).assert_one_line("lm.pt: exists")
