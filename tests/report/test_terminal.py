import os
import subprocess
import sys

import pytest

from cl33.report.training_results import recorded_controls
from tests.report.stored import edited, published, released, shown
from tests.support import ROOT, cl33


def crowded():
    """A whole published run with every WikiText figure inconclusive, and many notes."""
    report = published()
    for row in report["rows"]:
        if row["on_miss"]:
            row["verdict"] = "inconclusive"
        if row["claim"] in ("bottleneck.no_bypass", "bottleneck.causal"):
            row["covered"] = f"112 of 1,023 splits of {row['checkpoint']}"
    return report | {"notes": [f"note {number}: " + "long " * 60 for number in range(30)]}


@pytest.mark.parametrize("report", [released, published, crowded])
def test_the_summary_fits_a_screen_and_the_block_a_review(tmp_path, report):
    lines = shown(report(), tmp_path, "--claims-md", tmp_path / "r.md").out.splitlines()
    assert len(lines) <= 32 and max(map(len, lines)) <= 100
    block = (tmp_path / "r.md").read_text("utf-8").partition("<details>")[0]
    assert len(block.splitlines()) <= 25 and "- **Claim 2: holds**" in block


def test_the_block_names_all_that_a_review_needs(tmp_path):
    report = published() | {"command": "cl33 audit --bundle published -k 'a or `b`'"}
    shown(report, tmp_path, "--claims-md", tmp_path / "r.md")
    block = (tmp_path / "r.md").read_text("utf-8").partition("<details>")[0]
    hashes = [sha for name, sha in report["bundle"]["files"].items() if name.endswith(".pt")]
    facts = ["One Object: Memory", "Sutherland", "10.5281/zenodo.22684392", "torch 2.13.0"]
    for fact in (*facts, *hashes, report["bundle"]["revision"], f"`` {report['command']} ``"):
        assert fact in block


def test_failures_are_whole_however_many_and_long(tmp_path):
    report = crowded()
    failed = [row for row in report["rows"] if row["kind"] == "integrity"]
    for row in failed:
        row |= {"verdict": "fail", "detail": f"{row['id']} " + "is wrong " * 40 + "to the end"}
    out = shown(report, tmp_path).out
    assert all(row["detail"] in out for row in failed) and "more notes, which -v shows" in out
    assert f"FAIL: {len(failed)} results failed" in out
    assert "note 29" in shown(report, tmp_path, "-v").out


def test_a_caution_is_shown_before_any_note_and_named_in_the_last_line(tmp_path):
    out = shown(edited(published(), **{"chat-frozen": {"caution": "mind this"}}), tmp_path).out
    assert "mind this" in out.splitlines()[0] and "1 caution" in out.splitlines()[-1]


def test_each_pass_shows_what_it_was_held_against_and_the_allowance(tmp_path):
    lines = shown(released(), tmp_path, "-v").out.splitlines()

    def line(key):
        return " ".join(next(line for line in lines if f" {key} " in line).split())

    assert "93.48 ± 0.014 own frozen figure 93.479" in line("native")
    assert "1.19–1.22× 1.185 to 1.225 the paper 1.231×" in line("paper-scan_pinned")
    assert "≥ 0.8 none threshold 0.9819" in line("readable")
    quotient = "≈112× ± 0.5 the model card 112.903 (rounded terms allow 109.92 to 115.9) pass"
    assert quotient in line("paper-chat-wikitext-quotient")


def test_frozen_figures_on_the_releases_files_do_not_pass_for_the_papers(tmp_path):
    report = released()
    report["bundle"] |= {"name": "next", "differences_from_pins": ["README.md: other bytes"]}
    assert "None of the paper's figures" in " ".join(shown(report, tmp_path).out.split())
    assert "None of the paper's figures" not in " ".join(shown(published(), tmp_path).out.split())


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


def test_the_recorded_spread_of_the_ratio_stands_beside_claim_1(tmp_path):
    recorded = recorded_controls().model_dump(mode="json")
    for control in recorded["controls"].values():
        for run in control["runs"] if control["design"] == "whole" else ():
            run["ops_off_perplexity"] = run["mean_ablated_perplexity"] = 77 * run["perplexity"]
    report = released() | {"training_controls": recorded}
    out = shown(report, tmp_path, "--claims-md", tmp_path / "r.md").out
    block = (tmp_path / "r.md").read_text("utf-8").partition("<details>")[0]
    for text in (out, block):
        assert text.index("only path") < text.index("For scale") < text.index("A probe reads")
