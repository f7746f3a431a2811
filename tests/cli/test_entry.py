"""What every command shares, and pytest's own options under `cl33 audit`."""

import os
import subprocess
import sys

from cl33 import __version__
from cl33.bundle.manifest import format_manifest
from cl33.cli import GROUPS
from tests.support import ROOT, audit, cl33, ledger_of


def test_the_quick_commands_load_no_torch_and_survive_a_windows_code_page(tmp_path):
    (tmp_path / "SHA256SUMS").write_text(format_manifest({"模型.pt": "0" * 64}), "utf-8")
    script = (
        "import contextlib, sys\nfrom cl33.cli import main\n"
        "for words in (['--version'], ['--help'], ['verify', sys.argv[1]]):\n"
        "    with contextlib.suppress(SystemExit): main(words)\n"
        "assert 'torch' not in sys.modules"
    )
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], env=environment, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    lines = done.stdout.decode("cp1252").splitlines()
    assert lines[0] == f"cl33 {__version__}" and r"missing: \u6a21\u578b.pt" in lines[-2]


def test_an_error_of_the_system_gets_one_line(tmp_path):
    cl33("verify", tmp_path / ("x" * 300)).assert_one_line("cl33: ", "xxx")


def test_last_failed_runs_what_failed_and_leaves_nothing_in_the_folder(mine, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    with ledger_of(mine) as ledger:
        ledger["rows"]["frozen-rows"]["printed"] = "11"
    assert audit(mine, "--device=cpu", "-k", "frozen-rows or frozen-length").code == 1
    again = audit(mine, "--device=cpu", "--lf")
    assert again.code == 1 and set(again.rows) == {"frozen-rows"}
    assert list(work.iterdir()) == []


def test_a_node_id_selects_its_test_from_any_folder(tiny, tmp_path, monkeypatch):
    def collected(*arguments):
        words = audit(tiny, "--device=cpu", "--collect-only", "-q", *arguments).out.split()
        return [word for word in words if "::" in word]

    monkeypatch.chdir(tmp_path)
    grid = collected("claims/test_grid.py", "-p", "no:cacheprovider")
    assert len(grid) > 1 and all(node.startswith("claims/test_grid.py::") for node in grid)
    assert collected(grid[0]) == grid[:1]
    rest = collected("--deselect", grid[0])
    assert grid[0] not in rest and len(rest) > 30


def test_the_help_groups_the_commands_and_cuts_no_line():
    out = cl33("--help").out
    assert out.index("To audit a model") < out.index("  audit ") < out.index("  train ")
    assert "..." not in out.partition("Options")[2]


def test_an_audit_of_our_own_model_imports_only_these_folders(tiny):
    script = (
        "import contextlib, sys\nfrom cl33.cli import main\n"
        "with contextlib.suppress(SystemExit): main(['audit', '--bundle', sys.argv[1]])\n"
        "print(*{name.split('.')[1] for name in sys.modules if name.startswith('cl33.')"
        " and hasattr(sys.modules[name], '__path__')})"
    )
    command = [sys.executable, "-c", script, tiny]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    folders = {"audit", "bundle", "cli", "measure", "models", "oplm", "report", "runtime"}
    assert "Claim 2" in out and set(out.splitlines()[-1].split()) == folders


MISTAKES = {
    "audit": ["--bundle nowhere", "--baseline nowhere.json", "--device tpu"],
    "claims": ["--bundle nowhere"],
    "report": ["nowhere.json"],
    "fetch": ["full/notes.txt"],
    "verify": ["full"],
    "doctor": ["--bundle nowhere", "--out full"],
    "train": ["nowhere.toml out", "full/bad.toml out", "nowhere.txt out", "full full/notes.txt"],
    "freeze": ["nowhere", "full", "full --heldout-text nowhere.txt"],
    "manifest": ["nowhere"],
    "export": ["reference full", "nowhere out"],
    "bottleneck": ["--ckpt nowhere.pt", "--slice nowhere.npy", "--device tpu"],
    "readout": ["", "--heldout nowhere.npz"],
    "perplexity": ["--model nowhere.pt", "--model x --text-file nowhere.txt"],
    "generate": ["Hi --cut nothing", "Hi --ckpt nowhere.pt"],
    "lens": ["--text Hi --ckpt nowhere.pt"],
    "compare": ["nowhere reference", "reference reference --html full"],
    "controls": ["out.txt", "out.json --recipe full/bad.toml"],
    "tasks": ["out.txt", "out.json --recipe full/bad.toml"],
    "bench": ["--ckpt nowhere.pt", "--device tpu"],
}


def test_every_command_refuses_a_plain_mistake_before_it_imports_torch(tmp_path):
    assert MISTAKES.keys() == {one.__name__ for group in GROUPS.values() for one in group}
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes.txt").write_text("mine")
    (tmp_path / "full/bad.toml").write_text("seeds = [")
    script = (
        "import sys\nfrom cl33.cli import main\n"
        "for line in sys.argv[1:]:\n"
        "    try: main(line.split())\n"
        "    except SystemExit as end: assert end.code and 'torch' not in sys.modules, line"
    )
    lines = [f"{name} {words}" for name, mistakes in MISTAKES.items() for words in mistakes]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", script, *lines]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Usage" not in done.stderr, done.stderr


def test_threads_wait_without_spinning_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    cl33("--version")
    assert os.environ["OMP_WAIT_POLICY"] == "PASSIVE"
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    cl33("--version")
    assert os.environ["OMP_WAIT_POLICY"] == "ACTIVE"


def test_python_still_collects_its_garbage_at_exit():
    """Libraries such as triton report each object that is left, after the summary."""
    script = (
        "import gc\nfrom cl33.cli import main\n"
        "class Cycle:\n    def __del__(self): print('collected')\n"
        "gc.disable(); one = Cycle(); one.itself = one; del one; main(['--version'])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"cl33 {__version__}", "collected"]
