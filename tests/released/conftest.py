import shutil
from pathlib import Path

import pytest


@pytest.fixture
def released_bundle(tmp_path):
    """A copy of a tiny bundle that release 0.2.0 trained and froze, under the name it had then."""
    return shutil.copytree(Path(__file__).parent / "bundle-0.2.0", tmp_path / "tiny")
