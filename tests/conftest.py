import gc
import shutil
from functools import partial

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from cl33.api import AuditError, Settings, freeze
from cl33.measure import causality
from cl33.text.tokenizer import load_tokenizer
from tests.foreign.stand_ins import build
from tests.support import CHAT, build_tiny, fit_thresholds

TOKEN_BUDGET = causality.TOKEN_BUDGET
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The tests' tensors are so small that a second thread only waits."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # This is for the processes that tests start.
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_garbage_collection():
    """Unloading a model collects garbage, which need not walk through the libraries each time."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def each_split_on_one_row():
    """Tiny slices get the causality test of a real one, which takes half the passes."""
    causality.TOKEN_BUDGET = 0


@pytest.fixture(scope="module")
def each_split_on_every_row():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(causality, "TOKEN_BUDGET", TOKEN_BUDGET)
        yield


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """Makes a folder once for all the workers, and returns it. Such a folder is read only."""
    own = tmp_path_factory.getbasetemp()
    root = (own if worker_id == "master" else own.parent) / "shared"
    root.mkdir(exist_ok=True)

    def once(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (done := root / f"{name}.done").exists():
                make(root / name)
                done.touch()
        return root / name

    return once


@pytest.fixture(scope="session")
def tiny(shared):
    """A bundle of our own model, with lowered thresholds. `mine` is a copy to change."""
    return shared("tiny", build_tiny)


@pytest.fixture(scope="session")
def sound(shared):
    """A bundle of which both claims are true."""
    return shared("sound", partial(build_tiny, sound=True))


@pytest.fixture(scope="session")
def probe_of_another_model(shared):
    return shared("other", partial(build_tiny, seed=1)) / "probe.pt"


@pytest.fixture
def mine(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "tiny")


@pytest.fixture(scope="session")
def release(shared):
    """Returns a stand-in release by its name."""
    return lambda name: shared(name, partial(build, name))


@pytest.fixture(scope="session")
def frozen_release(shared, release):
    def make(folder):
        shutil.copytree(release("research"), folder)
        freeze(folder, Settings(trust_code=True), checkpoint=folder / CHAT)
        fit_thresholds(folder)

    return shared("foreign", make)


@pytest.fixture
def foreign(frozen_release, tmp_path):
    """A copy of a stand-in release, with a ledger of its own figures."""
    return shutil.copytree(frozen_release, tmp_path / "foreign")


@pytest.fixture(scope="session")
def tokenizer():
    try:
        return load_tokenizer()
    except AuditError as error:
        pytest.skip(f"needs the Hub: {error}")
