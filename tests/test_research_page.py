"""docs/researchers.md, as it stands, at a tiny size."""

import json
import re
import runpy
import shlex
import shutil
import sys

import numpy as np
import pytest
import torch

from cl33 import paths
from cl33.api import open_bundle
from tests import families
from tests.support import ROOT, audit, cl33

PAGE = (ROOT / "docs" / "researchers.md").read_text("utf-8")
RECIPE = """
model = { context = 16, blocks = 2, width = 16, layers = 1, heads = 2, mlp_width = 16, tower_width = 16, features = 16 }
lm = { phases = [{ steps = 12, rows = 8, context = 16, negatives = 64 }] }
probe = { hidden = 16, rank = 8, rows = 32, steps = 8, positions = 128, negatives = 64 }
slices = { frozen = 8, heldout = 8 }
"""  # noqa: E501


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.S)


def succeeds(command):
    result = cl33(*shlex.split(command.replace("--save-every 200", "--save-every 4"))[1:])
    assert result.code == 0, result.out + result.err
    return result


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """The folder after the page's commands, and what the comparison printed."""
    folder = tmp_path_factory.mktemp("week")
    random, words = np.random.default_rng(0), families.PROSE.split()
    lines = (json.dumps({"id": n, "body": " ".join(random.choice(words, 60))}) for n in range(60))
    (folder / "corpus.jsonl").write_text("\n".join(lines), "utf-8")
    (folder / "my-tokenizer").mkdir()
    families.tokenizer_of("llama2").save(str(folder / "my-tokenizer" / "tokenizer.json"))
    recipes = shutil.copytree(paths.RECIPES, folder / "recipes")
    (recipes / "small.toml").write_text(RECIPE)
    (folder / "cuts.py").write_text(blocks("python")[0])
    preparing, (comparing,) = map(str.splitlines, blocks("sh"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(paths, "RECIPES", recipes)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        for command in preparing:
            succeeds(command)
        for ledger in folder.glob("*/SHA256SUMS"):
            with ledger.with_name("ledger.toml").open("a", encoding="utf-8") as file:
                file.write("\n" + blocks("toml")[0])
        yield folder, succeeds(comparing).out


def test_the_page_ends_in_a_comparison_of_two_designs_with_plots(week):
    folder, printed = week
    assert "whole: scan-0 (seed 0), scan-1 (seed 1)" in printed
    assert "identity_scan against whole" in printed and "cannot speak" not in printed
    assert re.search(r"first_block_off .* to .* (differs|cannot tell)", printed)
    assert re.findall(r"still-1 +(\d+) ", printed) == ["4", "8", "12"]
    assert (folder / "comparison.html").read_text("utf-8").count("<svg") == 3


def test_the_cut_is_frozen_and_checked(week):
    assert "first_block: " in succeeds("cl33 freeze scan-0 cuts.py").out
    assert audit("scan-0", "cuts.py", "-k", "first_block").rows["first_block"]["verdict"] == "pass"


def test_the_bundle_records_its_tokenizer_and_every_command_uses_it(week):
    folder, _ = week
    assert "tokenizer.json" in (folder / "scan-0" / "SHA256SUMS").read_text()
    subject = open_bundle("scan-0").subject(slice="frozen")
    assert subject.model.vocab_size == families.tokenizer_of("llama2").get_vocab_size()
    assert subject.record("the work").tokens == [" the", " ", "w", "ork"]
    (folder / "t.txt").write_text("the work at dawn")
    found = succeeds("cl33 perplexity --model scan-0/lm.pt --text-file t.txt --json").json
    bits = found["tokens"] * np.log2(found["ppl"])
    assert found["bits_per_byte"] == pytest.approx(bits / len(" work at dawn"))
    report = audit("scan-0", "-k", "total-top1 or characters").report
    assert set(report["passage"]["spellings"].values()) >= {" ", "a"}
    assert all(row["measured"] is not None for row in report["rows"])


def test_the_python_on_the_page(week, capsys):
    exec(blocks("python")[1], {})
    out = capsys.readouterr().out
    assert out.startswith("[]\n") and "2, 15])" in out


def test_the_example_sweeps_the_blocks(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tiny), str(tmp_path / "blocks.png")])
    runpy.run_path(str(ROOT / "examples" / "sweep_blocks.py"), run_name="__main__")
    kept = torch.tensor([1.0, 0.0])[:, None]
    ratio = open_bundle(tiny).subject(slice="frozen").ratio(lambda r: r._replace(Bs=r.Bs * kept))
    assert capsys.readouterr().out.splitlines()[1:] == [f"block 1: {ratio:.3f}"]
    assert (tmp_path / "blocks.png").read_bytes().startswith(b"\x89PNG")
