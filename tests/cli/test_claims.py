import os
import subprocess
import sys

from tests.support import ROOT, cl33, ledger_of


def test_the_published_claims_are_listed_offline_and_without_torch(tmp_path):
    program = (
        "import sys\nfrom cl33.cli import main\ntry: main(['claims', '--bundle', 'published'])\n"
        "finally: assert not {'torch', 'pytest', 'huggingface_hub'} & sys.modules.keys()"
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "PYTHONIOENCODING": "utf-8"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=os.environ | offline, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.decode().splitlines()]
    headings = [line[:7] for line in lines if line.startswith(("Claim", "§"))]
    assert headings == ["Claim 1", "Claim 2", "§3.2 Cu"] and "at least 100×" in lines[4]
    assert any("paper 270× 269.473 to 270.527 a failure" in line for line in lines)
    assert any("paper about 61 ±15% 51.8439 to 70.1561 inconclusive" in line for line in lines)


def test_a_folders_own_ledger_is_listed_with_its_own_claims(mine):
    with ledger_of(mine) as ledger:
        ledger["rows"]["thing"] = {"claim": "mine.thing", "between": [1, 2]}
    short, full = (cl33("claims", "--bundle", mine, *more).out for more in ([], ["-v"]))
    assert "ledger: at least 3×" in short and "frozen at" in short and "mine.thing" in short
    assert "lm.pt" in full and "lm.pt" not in short
    entries = {
        one["key"]: one for one in cl33("claims", "--bundle", mine, "--json").json["entries"]
    }
    assert [entries["floor"][name] for name in ("part", "low", "high")] == ["Claim 1", 3, None]
    assert entries["floor"]["statement"] and entries["thing"]["high"] == 2


def test_a_missing_folder_gets_one_line(tmp_path):
    cl33("claims", "--bundle", tmp_path / "absent").assert_one_line("absent", "no such folder")
