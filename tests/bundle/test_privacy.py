"""No spelling of a local folder survives, and other text is left alone."""

import json
from pathlib import Path, PureWindowsPath
from urllib.parse import quote

import pytest

from cl33.bundle.privacy import without_folders


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "disk" / "Zoë Ng").mkdir(parents=True)
    (tmp_path / "Zoë Ng").symlink_to(tmp_path / "disk" / "Zoë Ng")
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "Zoë Ng")
    return tmp_path / "Zoë Ng"


@pytest.mark.parametrize(
    "spell",
    [
        str,
        Path.resolve,
        lambda path: quote(str(path)),
        lambda path: quote(str(path), safe=""),
        lambda path: json.dumps(str(path))[1:-1],
        lambda path: repr(str(PureWindowsPath(path)))[1:-1],
    ],
)
def test_the_home_folder_goes_in_every_spelling(home, spell):
    assert without_folders(f"in {spell(home)}. See {spell(home)}/a") == "in ~. See ~/a"


def test_other_peoples_homes_go_too():
    found = {"/home/bo/run": [r"C:\\Users\\bo\\run", "file:///Users/bo", "%2Fhome%2Fbo%2Frun", 3]}
    assert without_folders(found) == {"~/run": [r"~\\run", "file://~", "~%2Frun", 3]}


def test_the_deepest_folder_wins_and_lookalikes_stay(home):
    names = {home / "run": "mine", Path("/data"): "…", None: ""}
    text = f"{home}/run/lm.pt {home}/runs /data/x /big/data/x /data.txt"
    assert without_folders(text, names) == "mine/lm.pt ~/runs …/x /big/data/x /data.txt"
