import os
import subprocess
import sys

import pytest

from tests.report.stored import edited, published, released, shown
from tests.support import ROOT, cl33


def lines_of(result):
    return [" ".join(line.split()) for line in result.out.splitlines()]


def test_the_weights_come_first_and_each_figure_stands_beside_the_stated_one(tmp_path):
    report = published(**{"top1-dclm": 0.851})
    lines = lines_of(shown(report, tmp_path, "--md", tmp_path / "r.md"))
    assert lines[0].startswith("Weights: the paper's, mirrorethic/cl33-oplm at b081c1c")
    assert "top-1, wikipedia 0.82 paper 0.820" in lines
    assert "top-1, dclm 0.851 paper 0.842 MISSED" in lines
    assert lines[-1] == "The run did not pass: 1 test failed."
    block = (tmp_path / "r.md").read_text("utf-8").partition("<details>")[0]
    assert block.index("Weights:") < block.index("**Claim 1: PASS.") < block.index("2: FAIL.")
    assert "| top-1, dclm | 0.851 | paper 0.842 | MISSED |" in block


def test_figures_are_the_papers_only_in_the_ledger_that_we_ship(tmp_path):
    report = published()
    report["bundle"]["is_published_ledger"] = False
    lines = lines_of(shown(report, tmp_path, "-v"))
    assert "is not the one that we ship" in " ".join(lines)
    assert not any("paper 0" in one for one in lines)
    assert "top-1, wikipedia 0.82 stated 0.820" in lines


def test_the_block_names_all_that_a_review_needs(tmp_path):
    report = published() | {"command": "cl33 audit --bundle published -k 'a or `b`'"}
    shown(report, tmp_path, "--claims-md", tmp_path / "r.md")
    block = (tmp_path / "r.md").read_text("utf-8").partition("<details>")[0]
    hashes = [sha for name, sha in report["bundle"]["files"].items() if name.endswith(".pt")]
    facts = ["One Object: Memory", "Sutherland", "10.5281/zenodo.22684392", "torch 2.13.0"]
    for fact in (*facts, *hashes, report["bundle"]["revision"], f"`` {report['command']} ``"):
        assert fact in block


def test_failures_are_whole_however_many_and_long_and_notes_are_few(tmp_path):
    report = published() | {"notes": [f"note {number}" for number in range(30)]}
    failed = [row for row in report["rows"] if row["kind"] == "integrity"]
    for row in failed:
        row |= {"verdict": "fail", "detail": f"{row['id']} " + "is wrong " * 40 + "to the end"}
    out = shown(edited(report, readable={"caution": "mind this"}), tmp_path).out
    assert all(row["detail"] in out for row in failed) and f"{len(failed)} tests failed" in out
    assert "mind this" in out and "note 29" not in out and ", which -v shows." in out
    assert "note 29" in shown(report, tmp_path, "-v").out


def test_each_pass_shows_what_it_was_held_against_and_the_allowance(tmp_path):
    lines = lines_of(shown(released(), tmp_path, "-v"))

    def line(key):
        return next(line for line in lines if f" {key} " in line)

    assert "93.479" in line("native") and "frozen at 93.48 93.46565 to 93.49435" in line("native")
    assert "stated 1.19–1.22× 1.18488 to 1.22512" in line("paper-scan_pinned")
    assert "at least 0.8 none pass" in line("readable")
    assert "112.903 (rounded terms allow 109.92 to 115.9)" in line("paper-chat-wikitext-quotient")


def test_a_gpus_figure_gets_a_line_only_where_it_ends_otherwise(tmp_path):
    report = published()
    alone = shown(report, tmp_path).out
    twins = [row | {"id": f"{row['key']}-cuda", "device": "cuda"} for row in report["rows"]]
    report["rows"] += [row for row in twins if row["kind"] == "measurement"]
    assert shown(report, tmp_path).out == alone
    report["rows"][-1] |= {"verdict": "fail", "meets_claim": False}
    assert "attention zeroed (cuda)" in shown(report, tmp_path).out


@pytest.mark.parametrize("text", ["::notice::x", "  ::notice::x", "a\n::notice::x"])
def test_no_text_of_a_bundle_becomes_a_workflow_command(tmp_path, text):
    report = edited(published() | {"notes": [text]}, readable={"label": text, "part": text})
    lines = lines_of(shown(report, tmp_path, "-v"))
    assert any("notice" in line for line in lines)
    assert not any(line.startswith("::") for line in lines)


def test_the_summary_needs_nothing_beyond_cp1252_and_the_table_survives_it(tmp_path):
    for report in (released, published):
        shown(report(), tmp_path).out.encode("cp1252")
    done = subprocess.run(
        [sys.executable, "-m", "cl33", "report", tmp_path / "in.json", "-v"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        cwd=ROOT,
        capture_output=True,
    )
    assert done.returncode == 0 and "at least 100×" in done.stdout.decode("cp1252")


def test_no_output_may_replace_the_report_or_another_output(tmp_path):
    shown(released(), tmp_path)
    stored, other = tmp_path / "in.json", tmp_path / "other"
    before = stored.read_bytes()
    cl33("report", stored, "--claims-json", stored).assert_one_line("would be overwritten")
    cl33("report", stored, "--md", other, "--html", other).assert_one_line("would be overwritten")
    assert stored.read_bytes() == before and not other.exists()


def test_no_report_is_written_that_could_not_be_read(tmp_path, monkeypatch):
    shown(released(), tmp_path)
    size = (tmp_path / "in.json").stat().st_size
    monkeypatch.setattr("cl33.report.files.MAX_REPORT_BYTES", size + 1)
    copy = tmp_path / "copy.json"
    cl33("report", tmp_path / "in.json", "--claims-json", copy).assert_one_line("is over")
    assert not copy.exists()


def test_a_report_is_rendered_without_the_claims_and_our_ledgers(tmp_path, monkeypatch):
    reports = (released(), published(readable=0.5))
    expected = [shown(report, tmp_path, "-v").out for report in reports]
    for name in ("cl33.catalogue.runpy", "cl33.bundle.ledger._read_once"):
        monkeypatch.setattr(name, None)
    monkeypatch.setattr("cl33.catalogue.built_in_claims", None)
    outputs = ("-v", "--md", tmp_path / "r.md", "--html", tmp_path / "r.html")
    assert [shown(report, tmp_path, *outputs).out for report in reports] == expected
