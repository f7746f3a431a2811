"""Opens a stand-in release, and gets its scripts' own figures without a second process."""

import torch

from cl33.api import open_bundle
from cl33.witness.code import BOTTLENECK_SCRIPT, READOUT_SCRIPT, Code
from cl33.witness.following import follow
from cl33.witness.observer import DecodingObserver, LossObserver
from cl33.witness.printout import shows
from cl33.witness.process import perplexities, rates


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
