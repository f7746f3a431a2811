"""What users stored with an earlier release opens whole."""

import json
from pathlib import Path

from cl33.audit.report import read_report
from tests.support import audit, cl33

HERE = Path(__file__).parent


def test_a_report_of_0_1_0_keeps_every_field_and_renders(tmp_path):
    path = HERE / "report-0.1.0.json"
    kept = read_report(path).model_dump(mode="json", exclude_unset=True)
    assert kept == json.loads(path.read_text("utf-8"))
    result = cl33("report", path, "--claims-html", tmp_path / "page.html")
    assert result.code == 0 and "22.33×" in result.out and "controls: recorded" not in result.out


def test_a_ledger_of_0_1_0_is_audited_as_it_was():
    result = audit("reference", "--ledger", HERE / "ledger-0.1.0.toml", "--collect-only", "-q")
    stored = read_report(HERE / "report-0.1.0.json").rows
    assert result.code == 0 and result.out.count("-cpu]") == len(stored)
