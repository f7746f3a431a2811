"""docs/authors.md, from a trained model to a release that runs without cl33."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from cl33.api import Settings, Subject, open_bundle
from cl33.bundle.tree import File
from tests.support import ROOT, audit, cl33, flip_a_bit, ledger_of, rehash, rewrite

RELEASED = ROOT / "tests" / "released"
NOTES = "---\nlicense: mit\ntags: [walks]\n---\n\nTrained on walks."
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
    freeze, export, *_ = re.findall(r"```sh\n(.*?)```", page, re.S)[1].splitlines()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(work)
        patch.setenv("XDG_CACHE_HOME", str(work / "cache"))
        assert cl33("train", "recipe.toml", "my-model").code == 0
        assert cl33(*shlex.split(freeze, comments=True)[1:]).code == 0
        (work / "my-model" / "README.md").write_text(NOTES)
        (work / "my-model" / "LICENSE").write_text("Mine.")
        (work / "my-model" / ".env").write_text("TOKEN=made-up")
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
    result = cl33("export", made[0], tmp_path)
    files = contents(tmp_path)
    assert result.code == 0 and "leaves out: .env" in result.out and "LICENSE" in result.out
    assert ".env" not in files and files["LICENSE"] == b"Mine."
    assert re.search(rb"license: mit.*- walks\n- cl33\n.*pip install", files["README.md"], re.S)
    assert files["modeling_cl33.py"] == (ROOT / "cl33/oplm/modeling_cl33.py").read_bytes()
    assert files == contents(made[1]) and files["NOTES.md"] == NOTES.encode()
    assert all(files[name].count(b"\n") < 100 for name in files if name.startswith("repro_"))
    assert rb"not met: a \*tiny\* model" in files["README.md"]


def test_a_bundle_that_would_not_pass_is_not_exported(made, foreign, tmp_path):
    bundle, out = shutil.copytree(made[0], tmp_path / "copy"), tmp_path / "out"
    cl33("export", bundle, made[0]).assert_one_line("exists")
    cl33("export", bundle, bundle / "release").assert_one_line("inside the bundle")
    cl33("export", foreign, out).assert_one_line("only one model of cl33's")
    with ledger_of(bundle) as ledger:
        ledger["rows"]["native"]["printed"] = "68.6"
    cl33("export", bundle, out).assert_one_line("rows.native", "nothing was exported")
    flip_a_bit(bundle / "frozen.npy")
    cl33("export", bundle, out).assert_one_line("frozen.npy")
    assert not out.exists()


def test_a_release_states_only_what_the_export_confirmed(made, tmp_path):
    bundle = shutil.copytree(made[0], tmp_path / "copy")
    stated = {"checkpoint": "lm", "slice": "frozen", "printed": "99.0"}
    with ledger_of(bundle) as ledger:
        ledger["rows"]["mine"] = stated | {"claim": "mine.keys"}
        ledger["rows"]["cuts"] = stated | {"claim": "grid.cut", "of": ["my_cut"]}
        ledger["rows"]["slow"] = stated | {"claim": "control.plain_transformer", "of": "zeroed"}
    result = cl33("export", bundle, tmp_path / "out")
    assert all(f"leaves out rows.{key}: " in result.out for key in ("mine", "cuts-my_cut", "slow"))
    assert "99.0" not in (tmp_path / "out" / "ledger.toml").read_text("utf-8")
    with ledger_of(bundle) as ledger:
        ledger["rows"]["control"] = stated | {"claim": "control.cut", "of": "Bk_off"}
    cl33("export", bundle, tmp_path / "other").assert_one_line("rows.control", "expected 99.0")


def test_only_the_readme_at_the_top_becomes_the_notes(made, tmp_path):
    bundle = shutil.copytree(made[0], tmp_path / "copy")
    with ledger_of(bundle) as ledger:
        step = ledger["rows"]["lm-step"]
        step.update(basis="ours", source="docs/README.md")
    (bundle / "docs").mkdir()
    (bundle / "docs" / "README.md").write_text(f"It took {step['printed']} steps.")
    rehash(bundle)
    assert cl33("export", bundle, tmp_path / "out").code == 0
    result = audit(tmp_path / "out", "--trust-code", "-k", "figures-in")
    assert result.code == 0 and "figures-in-docs/README.md" in result.having("pass")


def test_the_second_round_replaces_the_first_release_and_nothing_else(made, tmp_path, monkeypatch):
    monkeypatch.chdir(work := shutil.copytree(made[0].parent, tmp_path / "work"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(work / "cache"))
    (work / "release" / ".git").mkdir()
    (work / "release" / ".git" / "HEAD").write_text("mine")
    shutil.copy("recipe.toml", "more.toml")
    rewrite(work / "more.toml", 'tokenizer = "tokenizer.json"', "")
    page = (ROOT / "docs" / "authors.md").read_text("utf-8")
    for line in re.findall(r"```sh\n(.*?)```", page, re.S)[2].splitlines():
        program, *words = shlex.split(line, comments=True)
        done = cl33(*words).code if program == "cl33" else subprocess.call([program, *words])
        assert done == 0, line
    weights = (path / "model.safetensors" for path in (work / "release", made[1]))
    assert next(weights).read_bytes() != next(weights).read_bytes()
    assert (work / "release/.git/HEAD").read_text() == "mine" and cl33(
        "verify", "release"
    ).code == 0

    with FileLock("release/.0.export.lock"):
        cl33("export", "my-model", "release").assert_one_line("another export")
    (work / "release" / "paper.txt").write_text("mine")
    rehash(work / "release")
    cl33("export", "my-model", "release").assert_one_line("paper.txt", "move it away")
    (work / "release" / "paper.txt").unlink()
    assert cl33("export", "my-model", "release").code == 0


def test_an_exported_chat_model_spells_a_turn_as_it_was_trained_and_ends_it(tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    bundle, release = RELEASED / "bundle-0.4.0", tmp_path / "release"
    assert cl33("export", bundle, release).code == 0
    tokenizer = AutoTokenizer.from_pretrained(release, trust_remote_code=False)
    turn = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    spelt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    assert spelt == "<|user|> the cat<|end|><|assistant|>"  # Release 0.4 put that space there.
    ends = tokenizer.convert_ids_to_tokens(GenerationConfig.from_pretrained(release).eos_token_id)
    assert ends == [tokenizer.eos_token, "<|end|>"]

    question = (
        "--chat",
        "the cat sees a",
        "--temperature=0",
        "--tokens=9",
        "--trust-code",
        "--json",
    )
    ours, theirs = (
        cl33("generate", "--ckpt", path, *question).json["text"]["native"].strip()
        for path in (bundle / "lm.pt", release / "model.safetensors")
    )
    assert ours == theirs and 0 < len(ours.split()) < 9
    model = pytest.importorskip("cl33.harness").HarnessModel(open_bundle(bundle).subject())
    prompt = model.apply_chat_template([{"role": "user", "content": "the cat sees a"}])
    request = SimpleNamespace(args=(prompt, {"until": [], "max_gen_toks": 9}))
    assert model.generate_until([request]) == [ours]


def test_what_transformers_saves_of_a_release_opens_with_its_code(made, tmp_path):
    ours = open_bundle(made[0]).subject(slice="frozen")
    ours.model.network.save_pretrained(tmp_path)
    theirs = Subject.open(File.loose(tmp_path / "model.safetensors"), None, "cpu", Settings(True))
    assert theirs.on(ours.slice).ratio("ops_off") == pytest.approx(ours.ratio("ops_off"), rel=1e-5)
