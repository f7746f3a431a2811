"""No command's output replaces a file that the command reads."""

import json
import shutil

import pytest

from cl33.bundle.files import read_text, write_text
from cl33.bundle.inputs import guarded_run
from cl33.cli import GROUPS
from cl33.errors import AuditError
from tests.support import ROOT, audit, cl33

RECIPE = """
tokenizer = "{tokenizer}"
model = {{ context = 8, blocks = 1, width = 8, layers = 1, heads = 1, features = 8 }}
lm = {{ phases = [{{ steps = 1, rows = 1, context = 8, negatives = 8 }}] }}
sources = [{{ name = "text", file = "{corpus}" }}]
"""
CONTROLS = 'seeds = 1\nheldout_rows = 1\ndesigns = { R0 = "whole" }'
PROBE = "probe = { hidden = 8, rank = 4, rows = 4, steps = 1, positions = 8, negatives = 8 }"
# Each line names one of its own inputs as an output.
LINES = [
    "audit --bundle tiny --claims-md tiny/frozen.npy",
    "audit --bundle tiny --ledger ledger.json --claims-json ledger.json",
    "audit --bundle tiny --baseline report.json --claims-html report.json",
    "report report.json --claims-json report.json",
    "compare report.json tiny --md report.json",
    "compare loose/lm.pt tiny --html loose/frozen.npy",
    "compare tiny tiny --claims cuts.py --md cuts.py",
    "doctor --bundle tiny --ledger ledger.json --out ledger.json",
    "doctor --bundle tiny --adapter cuts.py --out cuts.py",
    "controls corpus.json --recipe controls.toml --work work",
    "controls tokenizer.json --recipe controls.toml --work work",
    "tasks tasks.json --recipe tasks.json --work work",
    "train corpus.json loose --from loose/lm.pt --replace --work work",
    "train train.toml . --work work",
    "export tiny tiny",
    "freeze loose --heldout-text corpus.json --tokenizer tokenizer.json",
]
# `manifest` rewrites only the file that it is about, and `fetch` is tested against a local Hub.
WRITE_NO_INPUT = {"claims", "verify", "manifest", "fetch", "bottleneck", "readout", "perplexity"}
WRITE_NO_INPUT |= {"generate", "lens", "bench"}


@pytest.fixture(scope="module")
def work(tiny, tmp_path_factory):
    work = tmp_path_factory.mktemp("writing")
    shutil.copytree(tiny, work / "tiny")
    shutil.copytree(tiny, work / "loose", ignore=shutil.ignore_patterns("SHA256SUMS", "*.toml"))
    shutil.copy(tiny / "ledger.toml", work / "ledger.json")
    shutil.copy(ROOT / "fixtures/recipes/tasks.toml", work / "tasks.json")
    shutil.copy(ROOT / "tests/released/bundle-0.3.0/tokenizer.json", work)
    words = "the a cat dog bird sees hears follows near river hill at dawn".split()  # noqa: SIM905
    texts = (" ".join(words[n * k * k % 13] for k in range(90 + n)) for n in range(1, 40))
    (work / "corpus.json").write_text(json.dumps([{"text": text} for text in texts]))
    recipe = RECIPE.format(tokenizer="tokenizer.json", corpus="corpus.json")
    (work / "controls.toml").write_text(recipe + CONTROLS)
    (work / "train.toml").write_text(recipe + PROBE)
    (work / "cuts.py").write_text("# Mine.")
    (work / "report.json").write_text(json.dumps(audit(tiny, "-k", "floor").report))
    return work


@pytest.mark.parametrize("line", LINES)
def test_an_input_survives(work, tmp_path, monkeypatch, line):
    monkeypatch.chdir(copy := shutil.copytree(work, tmp_path / "copy"))
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    result = cl33(*line.split())
    assert result.code and any(word in result.err for word in ("overwritten", "exists", "inside"))
    assert before == {path: path.read_bytes() for path in before}


def test_the_table_has_every_command_that_writes():
    commands = {one.__name__ for group in GROUPS.values() for one in group}
    assert commands - WRITE_NO_INPUT == {line.split()[0] for line in LINES}


def test_the_writer_refuses_what_the_reader_opened_though_nobody_asked(tmp_path):
    (path := tmp_path / "a").write_text("mine")
    (tmp_path / "link").symlink_to(path)
    with guarded_run():
        read_text(path)
        with pytest.raises(AuditError, match="an input"):
            write_text(tmp_path / "link", "lost")
    assert path.read_text() == "mine"
