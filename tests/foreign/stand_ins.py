"""Opens a stand-in release, and gets its scripts' own figures without a second process."""

import runpy
import sys
from unittest.mock import patch

import torch

from cl33.api import open_bundle
from cl33.foreign.cross_check import PERPLEXITIES, Witness
from tests.support import ROOT, rehash, rewrite


def subjects(folder):
    bundle = open_bundle(folder, "published", trust_code=True)
    return bundle.subject("chat", "frozen"), bundle.subject("chat", "heldout")


def scripts_figures(subject):
    """Runs the script on the whole slice. It must print the figures that its tensors give."""
    sources, witness = subject.slice.source_names, Witness(subject, wanted=True)
    names = [*sources, "top1", "ce_bits"] if sources else PERPLEXITIES
    return {name: witness.figure(name) for name in names}


def edited(folder, *edits):
    for name, old, new in edits:
        rewrite(folder / name, old, new)
    rehash(folder)
    return subjects(folder)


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
