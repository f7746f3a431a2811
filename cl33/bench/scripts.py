"""Times our core checks beside a release's two scripts, each in a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from cl33.errors import AuditError
from cl33.foreign.weights import ForeignWeights
from cl33.foreign.witness.following import script_arguments
from cl33.models.weights import Weights


def against_the_scripts(weights: Weights) -> dict[str, Any] | None:
    """Returns None unless the checkpoint lies in a release with both scripts and their slices."""
    if not isinstance(weights, ForeignWeights):
        return None
    if len(scripts := [one for one in map(weights.script, (False, True)) if one]) < 2:
        return None
    tree, settings, code = weights.source.tree, weights.settings, scripts[0].code
    if not tree.folder or any(one.stored.name not in tree.hashes for one in scripts):
        return None
    weights.unload()
    report = code.folder / "_report.json"
    audit = ["-m", "cl33", "audit", f"--bundle={tree.folder.absolute()}", "-m", "core"]
    audit += [f"--device={weights.device}", f"--claims-json={report}"]
    audit += ["--trust-code"] * settings.trust_code
    audit += [f"--adapter={settings.adapter}"] if settings.adapter else []
    seconds = {"core checks": _seconds(audit, Path.cwd(), os.environ)}
    rows = json.loads(report.read_text("utf-8"))["rows"] if report.exists() else []
    if not rows or any(row["verdict"] == "error" for row in rows):
        raise AuditError(f"{tree.folder}: the core checks did not all measure; run cl33 doctor")
    hidden = {"CUDA_VISIBLE_DEVICES": "-1"} if weights.device.type == "cpu" else {}
    for one in scripts:
        command = [one.name, *script_arguments(code, one.name, one.files, one.stored)]
        seconds[one.name] = _seconds(command, code.folder, os.environ | hidden, one.name)
    ours, *theirs = seconds.values()
    ratio = {clock: ours[clock] / sum(one[clock] for one in theirs) for clock in ours}
    return {"seconds": seconds, "ratio": ratio}


def _seconds(
    command: list[str], folder: Path, variables: Any, script: str = ""
) -> dict[str, float]:
    """Returns the time on the wall, and that on the CPU where the system counts it."""
    start, spent = time.perf_counter(), sum(os.times()[2:4])
    done = subprocess.run(
        [sys.executable, *command], cwd=folder, env=variables, capture_output=True, check=False
    )
    if script and b"Traceback" in done.stderr:
        raise AuditError(f"{script}: {done.stderr.decode(errors='replace').splitlines()[-1]}")
    clocks = {"wall": time.perf_counter() - start, "CPU": sum(os.times()[2:4]) - spent}
    return {clock: seconds for clock, seconds in clocks.items() if seconds}
