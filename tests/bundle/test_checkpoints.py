import argparse

import numpy as np
import pytest
import torch

from cl33.api import AuditError, Unsupported, open_bundle
from cl33.bundle.checkpoints import Checkpoint, read_checkpoint
from cl33.bundle.probe_scores import stored_top1
from tests.support import checkpoint_of, rehash


@pytest.mark.parametrize(
    ("extra", "name"), [(np.float64(1), "numpy"), (argparse.Namespace(), "argparse.Namespace")]
)
def test_an_object_in_a_checkpoint_is_named_and_never_loaded(tmp_path, extra, name):
    torch.save({"model_state": {"w": torch.ones(2, 2)}, "extra": extra}, tmp_path / "c.pt")
    with pytest.raises(AuditError, match=f"c.pt: holds a {name}"):
        read_checkpoint(tmp_path / "c.pt", "c.pt")


def test_wrapper_prefixes_are_stripped_and_half_precision_is_widened(mine, tiny):
    with checkpoint_of(mine / "lm.pt") as saved:
        saved["model_state"] = {f"_orig_mod.{k}": v for k, v in saved["model_state"].items()}
    rehash(mine)
    subject, original = (open_bundle(folder).subject(slice="frozen") for folder in (mine, tiny))
    assert subject.score().perplexity == original.score().perplexity
    assert subject.weights.probe_checkpoint.state["output.weight"].dtype == torch.float16
    assert {parameter.dtype for parameter in subject.probe.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    "change", [lambda state: state.pop("lm_head.bias"), lambda state: state.update(x=torch.ones(1))]
)
def test_loading_is_strict(mine, change):
    with checkpoint_of(mine / "lm.pt") as saved:
        change(saved["model_state"])
    rehash(mine)
    with pytest.raises(
        AuditError, match=r"lm\.pt: .*(does not load strictly|does not fit its tensors)"
    ):
        open_bundle(mine).subject(slice="frozen").score()


def test_a_causal_mask_is_not_a_broken_weight_and_tied_weights_count_once():
    weight, mask = torch.ones(3, 3), torch.full((3, 3), -torch.inf).triu(1)
    checkpoint = Checkpoint("c", {"a": weight, "b": weight, "mask": mask, "bad": mask.T + 0}, {})
    assert checkpoint.not_finite() == ["bad"] and checkpoint.parameters == 27
    ends = {"padding": -torch.inf, "nan": torch.nan, "huge": torch.inf}
    biases = {name: torch.tensor([1.0, end]) for name, end in ends.items()}
    assert Checkpoint("c", biases, {}).not_finite() == ["nan", "huge"]


@pytest.mark.parametrize(
    "card",
    [
        {"top1": 0.86, "per_source": {"dclm": 0.842, "wiki": 0.8}},
        {"per_source_top1": {"dclm": 0.842}, "per_source_top5": {"dclm": 0.9}},
        {"by": {"dclm": {"n": 18, "top1": 0.842, "top5": 0.9, "ce_bits": 0.7}}},
        {"top1/dclm": 0.842, "top5/dclm": 0.9},
        {"rows": [{"source": "dclm", "acc": 0.842}, {"source": "wiki", "acc": 0.8}]},
        {"per_source": [("dclm", 0.842), ("wiki", 0.8)], "mix": {"dclm": 0.2}},
    ],
)
def test_a_stored_rate_is_found_in_any_nesting(card):
    assert stored_top1(Checkpoint("p", {}, {"card": card}), "dclm") == 0.842


@pytest.mark.parametrize("card", [{}, {"a": {"dclm": 0.1}, "b": {"dclm": 0.2}}])
def test_a_card_that_is_unclear_is_not_guessed_at(card):
    with pytest.raises(Unsupported):
        stored_top1(Checkpoint("p", {}, {"card": card}), "dclm")


def test_lightnings_weights_are_its_state_dict_whatever_else_it_holds(tmp_path):
    averaged, running = ({"weight": torch.full((2, 2), value)} for value in (1.0, 2.0))
    contents = {"current_model_state": running, "state_dict": averaged}
    torch.save(contents | {"pytorch-lightning_version": "2.6.0"}, tmp_path / "last.ckpt")
    assert read_checkpoint(tmp_path / "last.ckpt", "last.ckpt").state["weight"].sum() == 4
