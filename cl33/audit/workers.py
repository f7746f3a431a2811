"""Runs under pytest-xdist: keeps shared passes together, and shares out cores and GPUs."""

import os
from collections.abc import Sequence
from typing import Any

import pytest

from cl33.errors import AuditError

# A worker's input holds its place among its machine's workers, and their number, under this key.
PLACE = "cl33_place"


def _machine(spec: Any) -> str:
    if spec.ssh:
        return str(spec.ssh).split()[-1].rpartition("@")[2]
    return str(spec.socket or "").rpartition(":")[0]


def pytest_sessionstart(session: pytest.Session) -> None:
    """A script that a test starts in a worker must still find the modules beside it."""
    if hasattr(session.config, "workerinput"):
        os.environ.pop("PYTHONSAFEPATH", None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: Sequence[Any]) -> None:
    """A remote worker runs in a checkout of its own, into which xdist would copy pytest."""
    # A local worker would import from the current folder, which may be a bundle with code in it.
    environment = pytest.MonkeyPatch()
    environment.setenv("PYTHONSAFEPATH", "1")
    config.add_cleanup(environment.undo)
    if all(spec.popen for spec in specs) or config.option.rsyncdir or config.getini("rsyncdirs"):
        return
    for word in config.invocation_params.args:
        if os.path.exists(word):  # noqa: PTH110 (any word will do, even one too long for a path)
            raise pytest.UsageError(
                f"{word}: xdist passes no bare path to a remote worker. Run plain `pytest` in the"
                " checkout, without claims/, and write options as --bundle=DIR"
            )
    config.pluginmanager.getplugin("dsession").nodemanager.roots.clear()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    own = node.gateway.spec
    neighbours = [spec for spec in node.nodemanager.specs if _machine(spec) == _machine(own)]
    place = next((index for index, spec in enumerate(neighbours) if spec is own), 0)
    node.workerinput[PLACE] = (place, len(neighbours))


def share_out(config: pytest.Config) -> None:
    """Gives each worker its share of the cores. Call it before torch is imported."""
    if getattr(config.option, "dist", "no") == "load":
        config.option.dist = "loadgroup"
    if worker := getattr(config, "workerinput", None):
        config.option.loadgroup = True
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (cores or 1) // worker[PLACE][1])))


def missing_gpu(config: pytest.Config, device: str) -> str:
    """Says why a device cannot be used. Otherwise plain `cuda` now means this worker's GPU."""
    if device == "cpu":
        return ""
    import torch

    from cl33.measure.devices import available_device

    try:  # A device that was asked for has passed this already.
        available_device(device)
    except AuditError as error:
        return f"no GPU that torch can use: {error}" if torch.cuda.device_count() else "no GPU"
    if worker := getattr(config, "workerinput", None):
        torch.cuda.set_device(worker[PLACE][0] % torch.cuda.device_count())
    return ""
