"""Opens a stand-in release, and gets its scripts' own figures without a second process."""

import runpy
import sys
from unittest.mock import patch

import torch

from cl33.api import open_bundle
from cl33.foreign.witness.code import BOTTLENECK_SCRIPT, READOUT_SCRIPT, Code
from cl33.foreign.witness.following import follow
from cl33.foreign.witness.observer import DecodingObserver, LossObserver
from cl33.foreign.witness.printout import shows
from cl33.foreign.witness.process import perplexities, rates
from tests.support import ROOT


def subjects(folder):
    bundle = open_bundle(folder, "published", trust_code=True)
    return bundle.subject("chat", "frozen"), bundle.subject("chat", "heldout")


def scripts_figures(subject):
    """Runs the script on the whole slice. It must print the figures that its tensors give."""
    rows, weights = subject.slice, subject.weights
    ids, code = torch.from_numpy(rows.ids).long(), Code(weights.source.tree, True)
    if rows.sources is None:
        run = follow(code, BOTTLENECK_SCRIPT, [weights.source], rows, seen := LossObserver(ids))
        figures, printed = perplexities(seen), ["native_ppl", "ops_off_ppl"]
    else:
        files = [weights.source, weights.probe_file]
        run = follow(code, READOUT_SCRIPT, files, rows, seen := DecodingObserver(ids))
        figures, printed = rates(seen, rows), rows.source_names
    assert all(shows(run.output, figures[name]) for name in printed), run
    return figures


def build(name, folder):
    """Builds a stand-in in this process, which spares it the seconds that importing torch takes."""
    source = ROOT / "tests" / "releases" / name
    try:
        with (
            patch.multiple(sys, argv=["build.py", str(folder)], dont_write_bytecode=True),
            patch.object(sys, "path", [str(source), *sys.path]),
            torch.enable_grad(),
        ):
            runpy.run_path(str(source / "build.py"), run_name="__main__")
    finally:
        for path in source.glob("*.py"):
            sys.modules.pop(path.stem, None)
    return folder
