"""docs/authors.md, as it stands, from an installed wheel outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT, markov_rows, rewrite

PAGE = (ROOT / "docs" / "authors.md").read_text("utf-8")
RECIPE = """
[model]
context = 16
blocks = 2
width = 16
layers = 1
heads = 2
mlp_width = 32
tower_width = 32
features = 16
[lm]
phases = [{ steps = 30, rows = 8, context = 16, negatives = 128 }]
[probe]
hidden = 32
rank = 16
rows = 64
steps = 20
positions = 256
negatives = 128
[[sources]]
name = "text"
folder = "text"
"""


def blocks(language, page=PAGE):
    return re.findall(rf"```{language}\n(.*?)```", page, re.S)


@pytest.fixture
def installed(tmp_path):
    """Runs a command with the wheel installed, and this environment's other packages."""
    pytest.importorskip("build")
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "tests", "*.egg-info", "build")
    shutil.copytree(ROOT, source, ignore=ignored)
    python = [sys.executable, "-m"]
    subprocess.run(
        [*python, "build", "--wheel", "-o", tmp_path, source], check=True, capture_output=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run(
        [*python, "pip", "install", "-q", "--no-deps", "--target", site, wheel], check=True
    )
    shutil.rmtree(source)
    (site / "cl33" / "fixtures" / "recipes" / "small.toml").write_text(RECIPE)
    work.mkdir()
    # -S leaves out the .pth files, and with them an editable install of the checkout.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    environment = os.environ | {"PYTHONPATH": paths, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111

    def run(command):
        program, *arguments = shlex.split(command)
        script = [site / "bin" / "cl33"] if program == "cl33" else []
        line = [sys.executable, "-S", *script, *arguments]
        return subprocess.run(line, cwd=work, env=environment, capture_output=True, text=True)

    return work, run


def test_the_walk_through(tokenizer, installed):
    work, run = installed
    (work / "text").mkdir()
    for number, ids in enumerate(markov_rows(40, 120, 0) + 300):
        (work / "text" / f"{number:02}.txt").write_text(tokenizer.decode(ids.tolist()), "utf-8")
    (train, freeze, first_audit), (mark,) = blocks("sh")[0].splitlines(), blocks("toml")
    gate = blocks("sh", (ROOT / "docs" / "maintainers.md").read_text("utf-8"))[0].splitlines()[1]
    claim = blocks("python", (ROOT / "docs" / "own-claims.md").read_text("utf-8"))[0]

    def succeeds(command):
        done = run(command)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    succeeds(train)
    succeeds(freeze)
    ledger = work / "my-model" / "ledger.toml"
    for key in ("floor", "readable"):
        rewrite(ledger, f"[rows.{key}]\n", f"[rows.{key}]\n{mark}")
    assert "Claim 1" in succeeds(first_audit)
    stored = json.loads((work / "baseline.json").read_text("utf-8"))
    assert {row["id"]: row["verdict"] for row in stored["rows"]}["floor-cpu"] == "not-replicated"
    assert "Against baseline.json: 0 of " in succeeds(gate.partition("#")[0])

    (work / "my_claims").mkdir()
    (work / "my_claims" / "test_queries.py").write_text(claim)
    out = succeeds("cl33 audit --bundle my-model my_claims -k queries")
    assert re.search(r"mine.queries_matter .* PASS", out)
    assert succeeds("python -c \"import cl33.api; print(cl33.api.verify('my-model'))\"") == "[]\n"
    assert "our own small model" in succeeds("cl33 audit -k 'file or frozen-rows'")
