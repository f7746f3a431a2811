import shutil
import signal

import filelock
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cl33.api import AuditError
from cl33.bundle.files import copy_file
from cl33.bundle.tree import File
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import own_tokenizer
from cl33.text.slice_making import cut_slices
from cl33.text.tokenizer import encode, separator
from cl33.train import destination, loop, pipeline, staging
from cl33.train.corpus import Corpus, shuffled_rows, split_documents
from cl33.train.lm import train_lm
from cl33.train.recipe import Recipe
from cl33.train.sampled_softmax import SampledSoftmax
from cl33.train.state import lm_state_file
from tests import families
from tests.support import TINY, cl33, markov_rows

CPU = torch.device("cpu")


def documents(count=100):
    return [np.full(10 + number % 7, number, np.uint16) for number in range(count)]


def test_the_last_tenth_is_held_out_by_whole_documents():
    split = split_documents("s", documents())
    assert split.train.max() < split.tuning.min() <= split.tuning.max() < split.held_out.min()
    assert 0.10 <= len(split.held_out) / sum(map(len, documents())) < 0.12
    rows = shuffled_rows(Corpus({"s": split}).train, 0, 500, 9, seed=0)
    assert rows.max() == split.train.max()
    with pytest.raises(AuditError, match="at least 3"):
        split_documents("s", documents(2))


def test_the_two_slices_share_no_token_of_the_stream():
    frozen, heldout = cut_slices({"a": np.arange(5000, dtype=np.uint16)}, 16, 3, 9)
    assert (frozen.shape, heldout["a"].shape) == ((3, 17), (9, 16))
    assert not set(frozen.ravel()) & set(heldout["a"].ravel())


def test_the_sampled_loss_is_exact_when_every_token_is_sampled():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((30, 8), (50, 8), (50,))]
    targets = torch.randint(50, (30,))
    with torch.enable_grad():
        ours = SampledSoftmax(torch.ones(50), 1000)(*inputs, targets, 0)
        truth = F.cross_entropy(F.linear(*inputs), targets)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs), torch.autograd.grad(truth, inputs)
    )
    torch.testing.assert_close(ours, truth)


@pytest.fixture
def setting():
    phases = [{"steps": 5, "rows": 4, "context": 8}, {"steps": 4, "rows": 2, "context": 16}]
    sections = {"lm": {"phases": phases}, "probe": {"rows": 1, "steps": 1}}
    recipe = Recipe.model_validate({"sources": [{"name": "s", "folder": "."}], **sections})
    texts = list(markov_rows(50, 40, 0).astype(np.uint16))
    return recipe.model_copy(update={"model": TINY}), Corpus({"s": split_documents("s", texts)})


def test_a_killed_run_resumes_to_the_same_weights(setting, tmp_path, monkeypatch):
    whole, _ = train_lm(*setting, CPU, tmp_path / "whole.pt")
    monkeypatch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
    rate_factor, steps = loop.rate_factor, []

    def killed_once(step, *rest):
        steps.append(step)
        if steps.count(6) == 1:
            raise KeyboardInterrupt
        return rate_factor(step, *rest)

    monkeypatch.setattr(loop, "rate_factor", killed_once)
    with pytest.raises(KeyboardInterrupt):
        train_lm(*setting, CPU, tmp_path / "state.pt")
    resumed, _ = train_lm(*setting, CPU, tmp_path / "state.pt")
    assert steps == sorted(steps)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_changed_recipe_never_resumes_from_the_old_state(setting, tmp_path):
    recipe, corpus = setting
    other = recipe.model_copy(update={"seed": 1})
    assert lm_state_file(recipe, corpus, tmp_path) != lm_state_file(other, corpus, tmp_path)


def test_mistakes_get_one_line_and_lose_nothing(mine, tmp_path):
    (tmp_path / "r.toml").write_text("sed = 1")
    cl33("train", tmp_path / "r.toml", tmp_path / "b").assert_one_line("r.toml", "sed: unknown key")
    cl33("train", tmp_path, mine).assert_one_line("lm.pt", "--replace")
    (tmp_path / "empty").mkdir()
    cl33("train", tmp_path / "empty", tmp_path / "b").assert_one_line("no file that matches")


RECIPE = """
sources = [{ name = "text", folder = "text" }]
model = { context = 8, blocks = 1, width = 8, layers = 1, heads = 1, mlp_width = 8, features = 8 }
lm = { phases = [{ steps = 2, rows = 2, context = 8, negatives = 8 }] }
probe = { hidden = 8, rank = 4, rows = 8, steps = 2, positions = 16, negatives = 8 }
slices = { frozen = 1, heldout = 2 }
"""


@pytest.fixture
def train(tokenizer, tmp_path):
    (tmp_path / "text").mkdir()
    for number in range(10):
        (tmp_path / "text" / f"{number}.txt").write_text(f"Page {number} of a book. " * 20)
    (tmp_path / "r.toml").write_text(RECIPE)
    work = ("--work", tmp_path / "work")
    return lambda *flags: cl33("train", tmp_path / "r.toml", tmp_path / "b", *work, *flags)


def test_replace_removes_only_what_a_training_wrote(train, tmp_path):
    folder = tmp_path / "b"
    assert train("--save-every", 1).code == 0
    shutil.copy(folder / "lm.pt", folder / "steps" / "step-best.pt")
    theirs = {"steps/step-000007.pt", "steps/step-000001.png", "model.safetensors", "config.json"}
    for name in theirs:
        (folder / name).write_text("mine")
    train("--replace", "--safetensors").assert_one_line("config.json", "no earlier training")
    assert train("--replace").code == 0
    left = {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")}
    assert left == {*theirs, "steps/step-best.pt", *destination.FILES}
    (folder / "tokenizer.json").write_text("It would be taken for the new model's.")
    train("--replace").assert_one_line("tokenizer.json", "no earlier training")


def test_a_run_keeps_others_out_of_its_files_and_never_replaces_theirs(
    train, tmp_path, monkeypatch
):
    def meanwhile(*arguments):
        (lock,) = (tmp_path / "work").glob("lm-*.lock")
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(lock).acquire(blocking=False)
        (tmp_path / "b").mkdir()
        (tmp_path / "b" / "lm.pt").write_text("another run's")
        return train_lm(*arguments)

    monkeypatch.setattr(pipeline, "train_lm", meanwhile)
    assert "lm.pt: exists" in train().err
    assert [path.read_text() for path in (tmp_path / "b").iterdir()] == ["another run's"]


def test_the_probe_never_sees_text_that_is_also_held_out(train, tmp_path):
    quote = "".join(f" {number}" for number in range(100, 300))  # Each number is one token.
    (tmp_path / "text" / "0.txt").write_text(f"Quoted:{quote}")
    (tmp_path / "text" / "9.txt").write_text(quote)
    (tmp_path / "r.toml").write_text(RECIPE.replace("rows = 8,", "rows = 400,"))
    assert "the training text: 16 of " in train().out
    seen = torch.load(tmp_path / "b" / "probe.pt")["seen_tokens"].numpy()
    assert not seen[np.load(tmp_path / "b" / "heldout.npz")["ids"]].any()
    assert seen[encode([quote])[0]].sum() == 200 - 16


def test_a_trained_model_keeps_the_end_token_that_its_tokenizer_names(train, tmp_path):
    made = families.tokenizer_of("gpt2")
    made.add_special_tokens(["<turn>"])
    made.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<turn>"}')
    assert train("--tokenizer", tmp_path).code == 0
    weights = Subject.open(File.loose(tmp_path / "b" / "lm.pt"), None, "cpu").weights
    assert separator(own_tokenizer(weights)) == made.token_to_id("<turn>")


@pytest.mark.parametrize("command", ["controls", "tasks"])
def test_results_never_replace_the_recipe(command, tmp_path):
    (path := tmp_path / "r.json").write_text("seed = 1")
    cl33(command, path, "--recipe", path).assert_one_line("r.json", "an input")


def test_the_same_command_finishes_a_killed_copy_and_no_other_does(train, tmp_path, monkeypatch):
    def killed(source, path):
        if path.name == "probe.pt":
            path.with_name(".123.probe.pt").write_text("half a file")
            raise KeyboardInterrupt
        copy_file(source, path)

    with monkeypatch.context() as patch:
        patch.setattr(staging, "copy_file", killed)
        assert train().code != 0
    (tmp_path / "r.toml").write_text("seed = 1" + RECIPE)
    train().assert_one_line("lm.pt", "--replace")
    (tmp_path / "r.toml").write_text(RECIPE)
    assert train().code == 0
    names = {path.name for path in (tmp_path / "b").iterdir()}
    assert names == {"lm.pt", "probe.pt", "frozen.npy", "heldout.npz"}
    train().assert_one_line("lm.pt", "--replace")


def test_a_full_disk_gets_one_line_and_the_same_command_then_finishes(train):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        full = train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert full.code == 1 and "cannot write" in full.err.splitlines()[-1]
    assert train().code == 0


def test_a_damaged_state_file_is_named(setting, tmp_path):
    (tmp_path / "state.pt").write_bytes(b"PK")
    with pytest.raises(AuditError, match=r"state\.pt: damaged; delete it"):
        train_lm(*setting, CPU, tmp_path / "state.pt")
