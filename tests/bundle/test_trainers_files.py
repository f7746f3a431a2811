"""Checkpoints as other trainers save them give the figures of the same weights in our format."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from cl33.bundle.checkpoints import read_model
from cl33.bundle.tree import File
from cl33.models.designs import OperatorLM
from tests.support import CHAT, FROZEN, TINY, audit, cl33


def nanogpt(folder, state, config):
    optimiser = {"state": {0: {"exp_avg": torch.ones(2, 2)}}, "param_groups": [{"lr": 1e-3}]}
    contents = {"model": {f"_orig_mod.{key}": one for key, one in state.items()}, "iter_num": 80}
    contents |= {"model_args": config, "config": {"block_size": 8, "learning_rate": 1e-3}}
    torch.save(
        contents | {"optimizer": optimiser, "best_val_loss": torch.ones(())}, folder / "ckpt.pt"
    )
    return folder / "ckpt.pt"


def lightning(folder, state, config):
    """The keys are those that Lightning 2.6 writes."""
    best = {"best_model_score": torch.ones(()), "best_k_models": {"a.ckpt": torch.ones(())}}
    contents = {
        "epoch": 0,
        "global_step": 80,
        "pytorch-lightning_version": "2.6.6",
        "state_dict": {f"model.{key}": one for key, one in state.items()},
        "loops": {"fit_loop": {"state_dict": {}}},
        "callbacks": {"ModelCheckpoint{'monitor': 'loss'}": best},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2, 2)}}, "param_groups": []}],
        "lr_schedulers": [],
        "hparams_name": "kwargs",
        "hyper_parameters": {"config": config, "lr": 1e-3},
    }
    torch.save(contents, folder / "epoch=0-step=80.ckpt")
    return folder / "epoch=0-step=80.ckpt"


def bare(folder, state, config):
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    torch.save(state, folder / "weights.pth")
    return folder / "weights.pth"


def safetensors(folder, state, config):
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
    save_file({key: one.clone() for key, one in state.items()}, folder / "model.safetensors")
    return folder / "model.safetensors"


def figures(checkpoint, rows):
    result = cl33("bottleneck", "--ckpt", checkpoint, "--slice", rows, "--json", "--trust-code")
    assert result.code == 0, result.err
    return result.json["native_ppl"], result.json["ops_off_ppl"]


@pytest.fixture
def ours(tiny):
    """The state and the config of our own class, as a user's own training loop has them."""
    saved = torch.load(tiny / "lm.pt", weights_only=True)
    del saved["config"]["cl33_architecture"]
    return saved["model_state"], saved["config"]


@pytest.mark.parametrize("save", [nanogpt, lightning, bare, safetensors])
def test_our_model(save, ours, tiny, tmp_path):
    rows = shutil.copy(tiny / "frozen.npy", tmp_path)
    assert figures(save(tmp_path, *ours), rows) == figures(tiny / "lm.pt", rows)
    assert cl33("freeze", tmp_path).code == 0
    result = audit(tmp_path, "-k", "native or lm-")
    assert result.code == 0 and ("lm-step" in result.rows) == (save in (nanogpt, lightning))


def test_a_checkpoint_folder_that_the_real_trainer_wrote(ours, tiny, tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = OperatorLM(TINY)
            self.model.load_state_dict(ours[0])
            del self.model.lm_head.weight  # The Trainer saves no tied weight of a bare module.

        def forward(self, ids):
            return {"loss": self.model.emit(ids).Bs.sum()}

    options = {"max_steps": 1, "learning_rate": 0.0, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, **options)
    with torch.enable_grad():
        transformers.Trainer(Wrapper(), arguments, train_dataset=[{"ids": [1, 2]}]).train()
    folder = tmp_path / "checkpoint-1"
    (folder / "config.json").write_text(json.dumps(ours[1]))
    rows = shutil.copy(tiny / "frozen.npy", folder)
    assert (folder / "optimizer.pt").exists() and cl33("freeze", folder).code == 0
    assert figures(folder / "model.safetensors", rows) == figures(tiny / "lm.pt", rows)


@pytest.mark.parametrize("save", [lightning, safetensors])
def test_a_model_with_code_of_its_own(save, release, tmp_path):
    ignored = shutil.ignore_patterns("repro_*", "SHA256SUMS")
    folder = shutil.copytree(release("terse"), tmp_path / "theirs", ignore=ignored)
    saved, rows = torch.load(folder / CHAT, weights_only=True), folder / FROZEN
    other = save(folder, saved["weights"], saved["config"])
    assert figures(other, rows) == figures(folder / CHAT, rows)


def test_a_config_that_is_missing_or_wrong_gets_one_line(ours, tiny, tmp_path):
    state, config = ours
    command = ("bottleneck", "--ckpt", bare(tmp_path, *ours), "--slice", tiny / "frozen.npy")
    for text, cause in (
        (json.dumps(config | {"boost_scal": 0.1}), "boost_scal: unknown key"),
        (json.dumps(config | {"width": 32, "features": 32}), "does not fit its tensors"),
        ("{,}", "config.json: not valid JSON"),
    ):
        (tmp_path / "config.json").write_text(text)
        cl33(*command).assert_one_line(cause)
    (tmp_path / "config.json").unlink()
    cl33(*command).assert_one_line("weights.pth", "holds no config", "config.json")
    path = safetensors(tmp_path, state, config)
    path.write_bytes(path.read_bytes()[:-9])
    cl33("bottleneck", "--ckpt", path).assert_one_line("cut off")


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"config": {"scale": 1}}, {"scale": 1}),
        ({"cfg": {"scale": 1}}, {"scale": 1}),
        ({"config": {"scale": 1}, "cfg": {"scale": 3, "gate": 3}}, {"scale": 1}),
        ({"model_args": {"scale": 1}}, {"scale": 1, "bound": 2}),
        ({"hyper_parameters": {"scale": 1}}, {"scale": 1, "bound": 2}),
        ({}, {"scale": 2, "bound": 2}),
    ],
)
def test_a_config_file_never_overrides_the_checkpoints_own_settings(metadata, expected, tmp_path):
    (tmp_path / "config.json").write_text('{"scale": 2, "bound": 2}')
    torch.save({"model": {"weight": torch.ones(2, 2)}, **metadata}, tmp_path / "model.pt")
    assert read_model(File.loose(tmp_path / "model.pt")).config == expected
