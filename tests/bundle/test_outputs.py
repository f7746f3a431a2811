"""The guard refuses each way to lose a file, and nothing else."""

import os
from pathlib import Path

import pytest

from cl33.bundle.outputs import check_outputs
from cl33.errors import AuditError

INPUTS = [Path("cuts.py"), Path("claims"), None]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("bundle/steps/lm.pt", "claims/test_mine.py", "cuts.py", "old.md"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("bundle/SHA256SUMS").write_text(f"{'0' * 64}  steps/lm.pt\n")
    Path("claims/report.md").write_text("## Claim audit of mine\n")
    Path("soft").symlink_to("bundle/steps/lm.pt")
    Path("hard").hardlink_to("cuts.py")


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ("claims/../cuts.py", "an input"),
        ("hard", "an input"),
        ("claims/test_mine.py", "an input"),
        ("soft", "a file of a bundle"),
        ("bundle/SHA256SUMS", "a file of a bundle"),
        ("bundle/ledger.toml", "a file of a bundle"),
        ("new.md bundle/../new.md", "a file of its own"),
        ("bundle", "cannot write"),
        ("old.md/below", "cannot write"),
    ],
)
def test_an_output_is_refused_with_the_cause(outputs, cause):
    with pytest.raises(AuditError, match=cause):
        check_outputs(map(Path, outputs.split()), INPUTS)


def test_new_files_earlier_reports_and_devices_are_good_outputs():
    names = ["old.md", "new/a.md", "bundle/a.md", "claims/report.md", os.devnull, os.devnull]
    check_outputs([*map(Path, names), None], INPUTS)
    assert not Path("new").exists()


def test_a_listed_file_may_be_remade_unless_it_is_an_input():
    check_outputs([Path("soft")], INPUTS, may_be_listed=True)
    with pytest.raises(AuditError, match="an input"):
        check_outputs([Path("soft")], [Path("bundle/steps/lm.pt")], may_be_listed=True)
