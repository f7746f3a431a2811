"""The second witness: one of the release's own scripts, run whole in a process of its own."""

import os
import subprocess
import sys

from cl33.bundle.tree import File
from cl33.errors import Unsupported, first_line
from cl33.witness.code import Code

MAX_KEPT_CHARACTERS = 20_000


def run_script(code: Code, script: str, files: list[File], arguments: list[str]) -> str:
    """Its output. The exit status says little: the second script exits 0 on a mismatch."""
    if script in code.withheld:
        raise Unsupported(str(code.trust_error()))
    if script not in code.sources:
        raise Unsupported(f"the bundle has no {script}")
    try:
        code.link(files)
        done = subprocess.run(
            [sys.executable, script, *arguments],
            cwd=code.folder,
            env={**os.environ, "PYTHONIOENCODING": "utf-8", "PYTHONSAFEPATH": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise Unsupported(f"{script} could not be started: {first_line(error)}") from error
    output = done.stdout + (
        f"{done.stderr}(exit status {done.returncode})" if done.returncode else ""
    )
    return output.replace(f"{code.folder}{os.sep}", "")[-MAX_KEPT_CHARACTERS:]
