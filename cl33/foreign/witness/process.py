"""The second witness: one of the release's own scripts, run whole in a process of its own.

Nothing is patched there. An observer only looks at the tensors that the script scores.
"""

import json
import math
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import cl33
from cl33.bundle.privacy import without_folders
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import File
from cl33.errors import AuditError, Unsupported, first_line
from cl33.foreign.witness.code import READOUT_SCRIPT, Code
from cl33.foreign.witness.following import script_arguments
from cl33.foreign.witness.observer import DecodingObserver, LossObserver

MAX_KEPT_CHARACTERS = 20_000
FIGURES_FILE = "_figures.json"


class Testimony(NamedTuple):
    output: str
    figures: dict[str, float]  # computed from the script's tensors; empty if they were not seen
    aligned: bool  # whether each tensor is known for certain to belong to the rows that we took


def run_script(
    code: Code, script: str, files: list[File], rows: File, device: torch.device
) -> Testimony:
    """The exit status says little: the readout script exits 0 on a mismatch."""
    if script in code.withheld:
        raise Unsupported(str(code.trust_error()))
    if script not in code.sources:
        raise Unsupported(f"the bundle has no {script}")
    paths = [str(Path(cl33.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "PYTHONIOENCODING": "utf-8",
        "PYTHONSAFEPATH": "",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",
    }
    if device.type == "cpu":  # the script would take a GPU if it saw one
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
    try:
        code.link([*files, rows])
        arguments = script_arguments(code, script, files, rows.name)
        print(f"\ncl33: running the author's {script} as a second witness", file=sys.stderr)
        done = subprocess.run(
            [sys.executable, "-m", __name__, rows.name, script, *arguments],
            cwd=code.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except (OSError, AuditError) as error:
        raise Unsupported(f"{script} could not be started: {first_line(error)}") from error
    ending = f"{done.stderr}(exit status {done.returncode})" if done.returncode else ""
    output = without_folders(done.stdout + ending, {code.folder: "."})[-MAX_KEPT_CHARACTERS:]
    saved = code.folder / FIGURES_FILE
    figures, aligned = json.loads(saved.read_text("utf-8")) if saved.exists() else ({}, False)
    return Testimony(output, figures, aligned)


def perplexities(observer: LossObserver) -> dict[str, float]:
    """Needs two conditions on every row. The one with the lower loss is taken to be native."""
    observer.finish_batch()
    seen = {batch: losses for batch, losses in observer.losses.items() if len(losses) == 2}
    if not seen:
        return {}
    length = max(batch.length for batch in seen)
    seen = {batch: losses for batch, losses in seen.items() if batch.length == length}
    rows = sorted(row for batch in seen for row in batch.rows)
    if rows != sorted(observer.first_copy(row, length) for row in range(len(observer.ids))):
        return {}
    conditions = zip(*seen.values(), strict=True)
    native, off = sorted(float(torch.cat(losses).mean().exp()) for losses in conditions)
    return {"native_ppl": native, "ops_off_ppl": off, "ratio": off / native}


def rates(observer: DecodingObserver, rows: Slice) -> dict[str, float]:
    """Needs every position of every row to have been scored."""
    copies = [observer.first_copy(row, rows.ids.shape[1]) for row in range(len(rows.ids))]
    scores = observer.scores[copies]
    if scores.isnan().any():
        return {}
    top1, top5, nats = scores.mean((0, 1)).tolist()
    return {
        name: float(scores[torch.from_numpy(rows.sources == name), :, 0].mean())
        for name in rows.source_names
    } | {"top1": top1, "top5": top5, "ce_bits": nats / math.log(2)}


def _run_observed(slice_name: str, script: str, *arguments: str) -> None:
    rows, saved = read_slice(Path(slice_name), slice_name), Path(FIGURES_FILE).absolute()
    ids = torch.from_numpy(rows.ids).long()
    observer = DecodingObserver(ids) if script == READOUT_SCRIPT else LossObserver(ids)
    sys.argv = [script, *arguments]
    try:
        with observer:
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
    finally:
        if isinstance(observer, LossObserver):
            found = perplexities(observer), True
        else:
            found = rates(observer, rows), observer.in_step
        saved.write_text(json.dumps(found), "utf-8")


if __name__ == "__main__":
    _run_observed(*sys.argv[1:])
