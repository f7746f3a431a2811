import gc
import shutil
import subprocess
import sys
from functools import cache

import pytest
import torch
from hypothesis import settings

from cl33.api import AuditError, Settings, freeze
from cl33.bundle.tokenizer import load_tokenizer
from tests.support import CHAT, ROOT, build_tiny, fit_thresholds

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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A bundle of our own model, with lowered thresholds. Read only: `mine` is a copy to change."""
    return build_tiny(tmp_path_factory.mktemp("shared") / "tiny")


@pytest.fixture(scope="session")
def sound(tmp_path_factory):
    """A bundle of which both claims are true. Read only."""
    return build_tiny(tmp_path_factory.mktemp("shared") / "sound", sound=True)


@pytest.fixture
def mine(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "tiny")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """Builds a stand-in release by its name, once. Read only."""

    @cache
    def build(name):
        folder = tmp_path_factory.mktemp("releases") / name
        script = ROOT / "tests" / "releases" / name / "build.py"
        subprocess.run([sys.executable, "-B", script, folder], check=True, capture_output=True)
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
        return folder

    return build


@pytest.fixture(scope="session")
def frozen_release(release, tmp_path_factory):
    folder = shutil.copytree(release("research"), tmp_path_factory.mktemp("frozen") / "foreign")
    freeze(folder, Settings(trust_code=True), checkpoint=folder / CHAT)
    fit_thresholds(folder)
    return folder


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
