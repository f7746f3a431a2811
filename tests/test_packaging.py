"""What an install promises: every package, small audits, and imports that Windows has."""

import ast
import shutil
import subprocess
import tomllib

import pytest

from tests.support import ROOT

POSIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "tty"}


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "cl33").rglob("*.py")}
    assert {".".join(folder.parts) for folder in folders} <= set(listed["packages"])


def test_no_module_needs_a_posix_library_to_be_imported():
    for path in (*(ROOT / "cl33").rglob("*.py"), *(ROOT / "claims").rglob("*.py")):
        top = ast.parse(path.read_text("utf-8")).body
        names = {name.name for node in top if isinstance(node, ast.Import) for name in node.names}
        names |= {node.module for node in top if isinstance(node, ast.ImportFrom)}
        assert not names & POSIX_ONLY, path


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_audit_and_make_test_keep_each_others_install(tmp_path):
    (tools := tmp_path / ".venv" / "bin").mkdir(parents=True)
    for tool in ("uv", "pip", "pytest"):
        (tools / tool).write_text(f'#!/bin/sh\necho {tool} "$@" >> calls\n')
        (tools / tool).chmod(0o755)
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()

    def installs(target, build):
        (tmp_path / "calls").write_text("")
        command = ["make", "-f", ROOT / "Makefile", target, f"TORCH={build}", "EXTRAS="]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
        calls = (tmp_path / "calls").read_text()
        return calls.count("--reinstall-package torch"), calls.count("--editable")

    runs = [("audit", "cpu"), ("test", "cpu"), ("audit", "cpu"), ("test", ""), ("test", "cu126")]
    assert [installs(*run) for run in runs] == [(1, 1), (0, 1), (0, 0), (0, 0), (1, 0)]
    assert installs("audit", "cpu") == (1, 0)


def test_make_installs_the_extras_and_the_build_of_torch_only_on_request():
    def plan(*words):
        command = ["make", "--dry-run", "--always-make", "TORCH=", "EXTRAS=", *words]
        return subprocess.check_output(command, cwd=ROOT, text=True)

    assert '--editable "."' in plan("audit") and "--torch-backend" not in plan("audit")
    assert '".[harness]"' in plan("audit", "EXTRAS=harness")
    assert "--torch-backend cu126" in plan("audit", "TORCH=cu126")
    assert '".[corpus,harness,test,lint]"' in plan("test")
