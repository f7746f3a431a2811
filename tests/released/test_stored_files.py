"""What users stored with an earlier release opens whole."""

import json
from pathlib import Path

import pytest

from cl33.report.schema import read_report
from tests.support import audit, cl33

HERE = Path(__file__).parent


@pytest.mark.parametrize("name", ["report-0.1.0.json", "report-0.2.0.json"])
def test_a_report_keeps_every_field(name):
    kept = read_report(HERE / name).model_dump(mode="json", exclude_unset=True)
    assert kept == json.loads((HERE / name).read_text("utf-8"))


def test_a_bundle_of_0_2_0_passes_its_ledger_and_its_baseline(released_bundle):
    result = audit(released_bundle, "--device=cpu", f"--baseline={HERE / 'report-0.2.0.json'}")
    assert result.code == 0 and not result.having("fail", "error"), result.out
    assert {"native", "floor", "swap", "causal", "total-top1"} <= result.having("pass")


def test_a_report_of_0_1_0_renders(tmp_path):
    path = HERE / "report-0.1.0.json"
    result = cl33("report", path, "--claims-html", tmp_path / "page.html")
    assert result.code == 0 and "22.33×" in result.out and "controls: recorded" not in result.out


def test_a_ledger_of_0_1_0_is_audited_as_it_was():
    result = audit("reference", "--ledger", HERE / "ledger-0.1.0.toml", "--collect-only", "-q")
    stored = read_report(HERE / "report-0.1.0.json").rows
    assert result.code == 0 and result.out.count("-cpu]") == len(stored)
