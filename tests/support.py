"""Small bundles, and the real command run in this process."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tomlkit
import torch
import torch.nn.functional as F

from cl33.bundle.checkpoints import save_checkpoint
from cl33.bundle.manifest import files_to_list, format_manifest, sha256
from cl33.bundle.slices import read_slice
from cl33.bundle.tree import File
from cl33.cli import main
from cl33.models.config import LMConfig
from cl33.models.designs import OperatorLM
from cl33.publish.freeze import freeze
from cl33.runtime.subject import Subject
from cl33.text.slice_making import write_slices
from cl33.train.probe import save_probe, train_probe
from cl33.train.recipe import ProbeTraining

ROOT = Path(__file__).parents[1]
TINY = LMConfig(
    vocab_size=67, context=32, blocks=2, width=16, layers=1, heads=2, mlp_width=32,
    tower_width=32, features=16,
)  # fmt: skip
SOURCES = ("alpha", "beta", "gamma")
CHAT, PROSE, PROBE = "cl33_oplm_chat_236m.pt", "cl33_oplm_prose_236m.pt", "invert_probe_chat.pt"
FROZEN, HELDOUT = "eval_slice_prose_val.npy", "eval_slice_invert_heldout.npz"


@dataclass
class Result:
    code: int
    out: str
    err: str
    report: dict | None = None

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return {row["id"].removesuffix("-cpu"): row for row in self.report["rows"]}

    def having(self, *verdicts):
        return {key for key, row in self.rows.items() if row["verdict"] in verdicts}

    def assert_one_line(self, *parts):
        lines = self.err.strip().splitlines()
        assert self.code != 0 and len(lines) == 1, self.err + self.out
        assert all(part in lines[0] for part in parts), lines[0]


def cl33(*arguments):
    out, err, code = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    return Result(code, out.getvalue(), err.getvalue())


def audit(bundle, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        quiet = ("--capture=no", "-p", "no:hypothesispytest", "-p", "no:faulthandler")
        quiet += () if "--log" in str(arguments) else ("-p", "no:logging")
        quiet += ("-p", "no:unraisableexception")  # It collects garbage for most of a second.
        result = cl33("audit", f"--bundle={bundle}", f"--claims-json={path}", *quiet, *arguments)
        result.report = json.loads(path.read_text("utf-8")) if path.exists() else None
    return result


def run_pytest(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def own_claim(folder, bundle, body, **entry):
    (folder / "own").mkdir()
    path = folder / "own" / f"test_{folder.name}.py"
    path.write_text(
        "import os, numpy, pytest\nfrom cl33.api import Unsupported, measured\n"
        f"@pytest.mark.claim('mine.thing')\ndef test_thing(expected):\n    {body}\n"
    )
    with ledger_of(bundle) as ledger:
        ledger["rows"]["thing"] = {"claim": "mine.thing", **entry}
    return path


def markov_rows(count, length, seed, noise=0.1):
    """Text that a tiny model can learn: mostly a fixed walk over the vocabulary."""
    random = np.random.default_rng(seed)
    ids = random.integers(TINY.vocab_size, size=(count, length))
    for t in range(1, length):
        walks = random.random(count) > noise
        ids[walks, t] = (ids[walks, t - 1] * 5 + 3) % TINY.vocab_size
    return ids


def tiny_model(seed=0, steps=0):
    torch.manual_seed(seed)
    model = OperatorLM(TINY)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    with torch.enable_grad():
        for step in range(steps):
            ids = torch.from_numpy(markov_rows(16, 17, 1000 * seed + step + 10))
            loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    return model.eval().requires_grad_(False)


def through_its_parts(monkeypatch):
    """Makes our model's pass call `emit` and `read`, so that a test can plant a fault in them."""

    def forward(model, ids, edit=None):
        record = model.emit(ids)
        return model.head(model.read(edit(record) if edit else record))

    monkeypatch.setattr(OperatorLM, "forward", forward)


def build_tiny(folder, seed=0, sound=False):
    """A `sound` one meets the claims' own thresholds, with a wider probe."""
    folder.mkdir()
    save_checkpoint(folder / "lm.pt", tiny_model(seed, 80), TINY, 80)
    heldout = {name: markov_rows(8, 32, i + 1).astype(np.uint16) for i, name in enumerate(SOURCES)}
    write_slices(folder, markov_rows(10, 33, 0), heldout)
    subject = Subject.open(File.loose(folder / "lm.pt"))
    rows = torch.from_numpy(markov_rows(64, 32, 7))
    # A narrow probe, so that the sources' rates differ and lie below 1.
    recipe = ProbeTraining(hidden=64 if sound else 8, rank=None, rows=64, steps=90, positions=256)
    probe, _ = train_probe(subject, rows, recipe, seed, None)
    save_probe(
        folder / "probe.pt", probe, 120, rows, subject, read_slice(folder / "heldout.npz", "")
    )
    freeze(folder)
    if not sound:
        fit_thresholds(folder)
    return folder


def fit_thresholds(folder):
    """The thresholds of a real model mean nothing with a vocabulary of about a hundred."""
    with ledger_of(folder) as ledger:
        ledger["rows"]["floor"]["at_least"] = 3
        ledger["rows"]["readable"]["at_least"] = 0.5


@contextlib.contextmanager
def ledger_of(folder):
    path = folder / "ledger.toml"
    document = tomlkit.parse(path.read_text("utf-8"))
    yield document
    path.write_text(tomlkit.dumps(document), "utf-8")


@contextlib.contextmanager
def checkpoint_of(path):
    contents = torch.load(path, weights_only=True)
    yield contents
    torch.save(contents, path)


@contextlib.contextmanager
def arrays_of(path):
    arrays = dict(np.load(path))
    yield arrays
    np.savez(path, **arrays)


def rehash(folder):
    hashes = {name: sha256(folder / name) for name in files_to_list(folder)}
    (folder / "SHA256SUMS").write_text(format_manifest(hashes), "utf-8")


def rewrite(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
