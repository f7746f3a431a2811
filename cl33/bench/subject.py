"""What is timed by default: our model and probe at the published shape, with random weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from cl33.bundle.checkpoints import save_checkpoint
from cl33.bundle.tree import File
from cl33.models import config
from cl33.models.designs import OperatorLM
from cl33.oplm.probe import Probe
from cl33.runtime.subject import Subject


@contextmanager
def random_subject(device: str) -> Iterator[Subject]:
    """Saves the model to files first, so that it is loaded as any audit would load it."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        lm, probe = Path(folder, "published_shape.pt"), Path(folder, "probe.pt")
        torch.manual_seed(0)
        save_checkpoint(lm, OperatorLM(config.PUBLISHED_SHAPE), config.PUBLISHED_SHAPE, 0)
        save_checkpoint(probe, Probe(config.PUBLISHED_PROBE_SHAPE), config.PUBLISHED_PROBE_SHAPE, 0)
        yield Subject.open(File.loose(lm), File.loose(probe), device)
