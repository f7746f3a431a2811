"""Runs the composite action's audit step as the runner would. actionlint checks the rest."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text("utf-8"))
STEP = next(step for step in ACTION["runs"]["steps"] if step.get("id") == "audit")

pytestmark = pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="needs bash")


def run_step(folder, program, **inputs):
    """`program` takes the place of the cl33 that the step before installs."""
    command = folder / "cl33" / "bin" / "cl33"
    command.parent.mkdir(parents=True)
    command.write_text(f"#!/bin/sh\n{program}\n")
    command.chmod(0o755)
    values = {name: one.get("default") for name, one in ACTION["inputs"].items()} | inputs
    variables = {
        name: values[expression.strip("${} ").removeprefix("inputs.")]
        for name, expression in STEP["env"].items()
    }
    variables |= {"RUNNER_TEMP": folder, "PYTHONPATH": ROOT}
    variables |= {name: folder / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
    return subprocess.run(
        ["bash", "-eo", "pipefail", "-c", STEP["run"]],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
    )


def test_a_failing_audit_fails_the_step_and_still_leaves_its_evidence(mine, tmp_path):
    (mine / "probe.pt").write_bytes(b"stale")
    program = f'exec "{sys.executable}" -m cl33 "$@"'
    done = run_step(tmp_path, program, bundle=mine, arguments="-k 'file or arithmetic'")
    assert done.returncode == 1, done.stdout + done.stderr
    reports = Path((tmp_path / "GITHUB_OUTPUT").read_text().strip().removeprefix("reports="))
    assert len(list(reports.iterdir())) == 4
    assert (
        "-k 'file or arithmetic'" in json.loads((reports / "report.json").read_bytes())["command"]
    )
    assert "did not pass: 1 test failed" in (tmp_path / "GITHUB_STEP_SUMMARY").read_text("utf-8")


def test_inputs_reach_the_command_as_text(tmp_path):
    inputs = {"bundle": "my model; $(echo no)", "baseline": "b.json", "ledger": "published"}
    done = run_step(tmp_path, 'printf "%s\\n" "$@"', strict="true", **inputs)
    words = done.stdout.splitlines()
    assert {f"--{name}={value}" for name, value in inputs.items()} <= set(words)
    assert done.returncode == 0 and "--strict" in words and "--trust-code" not in words


def test_a_misspelt_switch_is_not_taken_for_false(tmp_path):
    done = run_step(tmp_path, "exit 0", bundle="reference", strict="yes")
    assert done.returncode == 2 and "true or false" in done.stderr


def test_the_documented_example_has_ten_lines_and_only_known_inputs():
    text = (ROOT / "docs" / "maintainers.md").read_text("utf-8")
    example = text.partition("```yaml\n")[2].partition("```")[0]
    given = yaml.safe_load(example)["jobs"]["audit"]["steps"][-1]["with"]
    assert len(example.splitlines()) <= 10 and "bundle" in given
    assert given.keys() <= ACTION["inputs"].keys()
