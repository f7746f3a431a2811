"""docs/authors.md, from a trained model to a release that runs without cl33."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cl33.api import open_bundle
from tests.support import ROOT, audit, cl33, flip_a_bit, ledger_of, rehash, rewrite

RELEASED = ROOT / "tests" / "released"
# This runs several programs in one process, because importing transformers takes seconds.
WITHOUT_CL33 = """
import contextlib, io, json, runpy, sys
sys.modules.update(cl33=None, pydantic=None)
results = []
for words in json.loads(sys.argv[1]):
    sys.argv, out, code = words, io.StringIO(), 0
    with contextlib.redirect_stdout(out):
        try:
            runpy.run_path(words[0], run_name="__main__")
        except SystemExit as stop:
            code = stop.code
    results.append([code, out.getvalue()])
print(json.dumps(results))
"""
WITH_TRANSFORMERS = """
import torch
{loading}
ids = torch.tensor([tokenizer("the cat sees a dog near the river").input_ids])
tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
pair = tokenizer(["the cat sees", "a dog near the river"], return_tensors="pt", padding=True)
greedy = dict(max_new_tokens=5, min_new_tokens=5, do_sample=False, use_cache=True, pad_token_id=0)
output = model(ids, labels=ids)
torch.save([ids, output.logits.detach(), output.loss.detach(), model.generate(ids[:, :3], **greedy),
            model.generate(**pair, **greedy)], "{out}")
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A tiny model with both memories, trained, frozen and exported by the page's commands."""
    work = tmp_path_factory.mktemp("author")
    shutil.copy(RELEASED / "recipe-0.3.0.toml", work / "recipe.toml")
    shutil.copy(RELEASED / "bundle-0.3.0" / "tokenizer.json", work)
    sentence = "the a cat dog bird sees hears follows near river hill at dawn"
    words = np.array(sentence.split())
    walks = np.random.default_rng(0).choice([1, 1, 1, 1, 4], (60, 60)).cumsum(1) % len(words)
    lines = (json.dumps({"text": " ".join(words[walk])}) for walk in walks)
    (work / "corpus.jsonl").write_text("\n".join(lines))
    page = (ROOT / "docs" / "authors.md").read_text("utf-8")
    freeze, export, *_ = re.findall(r"```sh\n(.*?)```", page, re.S)[0].splitlines()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(work)
        patch.setenv("XDG_CACHE_HOME", str(work / "cache"))
        assert cl33("train", "recipe.toml", "my-model").code == 0
        assert cl33(*shlex.split(freeze, comments=True)[1:]).code == 0
        (work / "my-model" / "README.md").write_text("Trained on walks.")
        rehash(work / "my-model")
        with ledger_of(work / "my-model") as ledger:
            for key in ("floor", "readable"):
                ledger["rows"][key].update(on_miss="not-replicated", reason="a *tiny* model")
        result = cl33(*shlex.split(export, comments=True)[1:])
        assert result.code == 0, result.err
    return work / "my-model", work / "release"


def test_the_release_runs_where_cl33_cannot_be_imported(made, tmp_path):
    bundle, release = made
    release = shutil.copytree(release, tmp_path / "release")
    card = (release / "README.md").read_text("utf-8")
    loading = re.findall(r"```python\n(.*?)```", card, re.S)[0]
    program = WITH_TRANSFORMERS.format(loading=loading, out=(tmp_path / "out.pt").as_posix())
    (tmp_path / "load.py").write_text(program)
    weights = load_file(release / "model.safetensors")
    save_file({key: 0.9 * one for key, one in weights.items()}, tmp_path / "other.safetensors")
    scripts = [shlex.split(line)[1:] for line in card.splitlines() if line.startswith("python ")]
    programs = [*scripts, *([*one, "--ckpt", "../other.safetensors"] for one in scripts)]
    programs += [["repro_reverse_readout.py", "--text", "the cat"], ["../load.py"]]
    done = subprocess.run(
        [sys.executable, "-B", "-c", WITHOUT_CL33, json.dumps(programs)],
        cwd=release,
        env=os.environ | {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    codes, outputs = zip(*json.loads(done.stdout), strict=True)
    assert [str(code)[:8] for code in codes] == ["0", "0", "MISMATCH", "MISMATCH", "0", "0"]
    assert all("All match" in out for out in outputs[:2]) and "read back: " in outputs[4]

    subject = open_bundle(bundle).subject(slice="frozen")
    printed = float(re.findall(r"ratio: (.*)", outputs[0])[0])
    assert printed == pytest.approx(subject.ratio("ops_off"), rel=1e-4)
    ids, logits, loss, alone, padded = torch.load(tmp_path / "out.pt")
    torch.testing.assert_close(logits, subject.model(ids))
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]))
    chosen = subject.model(alone[:, :-1])[0, 2:, :-1].argmax(-1)  # The last id ends a text.
    assert alone[0, 3:].tolist() == chosen.tolist() == padded[0, -5:].tolist()


def test_the_release_passes_as_other_peoples_code_and_a_wrong_cell_fails(made, tmp_path):
    result = audit(made[1], "--trust-code", "--device=cpu")
    assert not result.having("fail", "error", "unmeasured"), result.out
    assert {"native", "swap", "causal", "eta_off", "top1-words"} <= result.having("pass")
    assert "cl33's own" not in str(result.report["bindings"]) and "stated " in result.out
    assert cl33("verify", made[1]).code == 0

    release = shutil.copytree(made[1], tmp_path / "release")
    native, off = (result.rows[key]["expected"] for key in ("native", "ops_off"))
    rewrite(release / "README.md", f"| {native} |", f"| {off} |")
    rewrite(release / "README.md", "## Claim 1\n", f"## Claim 1\n\nIts perplexity is {native}.\n")
    rehash(release)
    card = audit(release, "-k", "figures-in").rows["figures-in-README.md"]
    assert card["verdict"] == "fail" and card["detail"].count("(rows.") == 1


def test_exporting_twice_gives_the_same_bytes_and_keeps_the_authors_notes(made, tmp_path):
    assert cl33("export", made[0], tmp_path).code == 0
    files = contents(tmp_path)
    assert files == contents(made[1]) and files["NOTES.md"] == b"Trained on walks."
    assert all(files[name].count(b"\n") < 100 for name in files if name.startswith("repro_"))
    assert rb"not met: a \*tiny\* model" in files["README.md"]


def test_a_bundle_that_would_not_pass_is_not_exported(made, foreign, tmp_path):
    bundle, out = shutil.copytree(made[0], tmp_path / "copy"), tmp_path / "out"
    cl33("export", bundle, made[1]).assert_one_line("exists")
    cl33("export", bundle, bundle / "release").assert_one_line("inside the bundle")
    cl33("export", foreign, out).assert_one_line("only one model of cl33's")
    with ledger_of(bundle) as ledger:
        ledger["rows"]["native"]["printed"] = "68.6"
    cl33("export", bundle, out).assert_one_line("rows.native", "nothing was exported")
    flip_a_bit(bundle / "frozen.npy")
    cl33("export", bundle, out).assert_one_line("frozen.npy")
    assert not out.exists()
