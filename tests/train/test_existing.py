import shutil

import numpy as np
import pytest
import torch

from cl33.api import open_bundle
from cl33.bundle.checkpoints import save_checkpoint
from cl33.models.designs import OperatorLM
from tests import families
from tests.support import CHAT, ROOT, TINY, audit, checkpoint_of, cl33


@pytest.fixture
def weights_and_code(release, tmp_path):
    """A foreign model with GPT-2's vocabulary, and nothing else of a bundle."""
    folder = tmp_path / "theirs"
    ignored = shutil.ignore_patterns("repro_*", "*prose*", "*probe*", "*.npz", "SHA256SUMS")
    shutil.copytree(release("terse"), folder, ignore=ignored)
    with checkpoint_of(folder / CHAT) as saved:
        size, random = saved["config"]["ntok"], torch.Generator().manual_seed(0)
        saved["config"]["ntok"] = 50257
        for key, tensor in saved["weights"].items():
            if len(tensor) == size:
                saved["weights"][key] = torch.randn(50257, *tensor.shape[1:], generator=random)
    return folder


def test_from_weights_and_text_to_an_audit(tokenizer, weights_and_code, tmp_path):
    folder, text = weights_and_code, (ROOT / "README.md").read_text("utf-8")
    for name, part in (
        ("held/a/1.txt", text[:900]),
        ("held/b/1.txt", text[900:1800]),
        ("train/1.txt", text[1800:]),
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(part, "utf-8")
    freeze = ("freeze", folder, "--trust-code")
    cl33(*freeze).assert_one_line("no .npy slice", "--heldout-text")
    assert cl33(*freeze, "--heldout-text", tmp_path / "held", "--context", 32).code == 0
    assert "has no probe" in audit(folder, "--trust-code", "-m", "core").out
    cl33(*freeze, "--heldout-text", tmp_path / "train").assert_one_line("frozen.npy: exists")
    held = np.load(folder / "heldout.npz")["ids"]
    (tmp_path / "train" / "2.txt").write_text(tokenizer.decode(held[1].tolist()), "utf-8")
    probing = (*freeze, "--probe-text", tmp_path / "train", "--probe-steps")
    assert "tokens overlap the held-out rows" in cl33(*probing, 8).out
    # A command that was killed after it wrote the slices and the probe can be given again.
    assert cl33(*probing, 8, "--heldout-text", tmp_path / "held", "--context", 32).code == 0
    cl33(*probing, 9).assert_one_line("probe.pt: exists")
    result = audit(folder, "--trust-code", "-m", "core")
    assert result.having("pass") >= {"swap", "native", "top1-a", "top1-b", "card-a", "total-top1"}
    assert result.having("fail", "error") <= {"floor", "readable"}


def test_freeze_records_a_tokenizer_and_cuts_the_slices_with_it(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    config = TINY.model_copy(update={"vocab_size": families.VOCABULARY})
    save_checkpoint(folder / "lm.pt", OperatorLM(config), config, 0)
    (tmp_path / "held.csv").write_text("body\n" + "".join(f"the work {n}\n" for n in range(99)))
    for family in ("llama2", "gpt2"):
        families.tokenizer_of(family).save(str(tmp_path / f"{family}.json"))
    freeze = ("freeze", folder, "--heldout-text", tmp_path / "held.csv", "--text-column", "body")
    cl33(*freeze).assert_one_line("--tokenizer")
    named = (*freeze, "--tokenizer", tmp_path / "llama2.json")
    for mistake in (("--probe-text", tmp_path / "mistyped"), (tmp_path / "mistyped",)):
        cl33(*named, *mistake).assert_one_line("mistyped")
        assert [path.name for path in folder.iterdir()] == ["lm.pt"]
    assert cl33(*named).code == 0
    subject = open_bundle(folder).subject(slice="frozen")
    assert subject.tokenizer.decode(subject.ids[0].tolist(), False).startswith("<s> the work 0<")
    cl33(*freeze, "--tokenizer", tmp_path / "gpt2.json").assert_one_line("exists with other tokens")
