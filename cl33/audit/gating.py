"""Applies the baseline to a run, so that each regression is one failed test."""

from pathlib import Path

import pytest

from cl33.audit import device_agreement
from cl33.audit.facts import Facts
from cl33.errors import AuditError
from cl33.report.gate import Comparison, compare, is_another_model, read_baseline, regression
from cl33.report.notation import visible
from cl33.report.schema import Report, Row
from cl33.runtime.bundle import Bundle

# With any of these, pytest runs no test and exits 0.
_LISTING_OPTIONS = ("collectonly", "showfixtures", "show_fixtures_per_test", "markers", "cacheshow")


class Gate:
    def __init__(self, config: pytest.Config, bundle: Bundle, path: Path) -> None:
        if config.option.quick:
            raise AuditError(f"{path}: --quick is a preview, and cannot be gated; leave one out")
        self.path, self.baseline = path, read_baseline(path, bundle.ledger.name)
        if any(getattr(config.option, name, None) for name in _LISTING_OPTIONS):
            raise AuditError(f"{path}: --baseline needs a run, and this command only lists things")
        in_one_line = is_another_model(self.baseline, bundle.tree.hashes)
        self.earlier = {} if in_one_line else {row.id: row for row in self.baseline.rows}
        self.found: dict[str, str] = {}  # The regressions of the tests that ran, by result.

    def regressed(self, row: Row, facts: Facts) -> bool:
        before = self.earlier.get(row.id)
        if found := before and regression(before, row, self.baseline.slices, facts.slices):
            self.found[row.id] = visible(f"regression: {found}")
        return bool(found)

    def marked(self, row: Row) -> Row:
        """Returns the result as a failure if it has regressed. An error stays an error."""
        if row.id not in self.found:
            return row
        detail = "; ".join(filter(None, (row.detail, self.found[row.id])))
        verdict = "error" if row.verdict == "error" else "fail"
        return row.model_copy(update={"verdict": verdict, "detail": detail})

    def compare(self, report: Report, entries: list[Row]) -> Comparison:
        core = {device_agreement.KEY: True} | {row.key: row.core for row in entries}
        return compare(self.baseline, report, core)

    def uncounted(self, comparison: Comparison) -> dict[str, str]:
        """Returns what fails the gate and has no test of its own, such as a deleted entry."""
        if not (comparison.regressions or comparison.compared):
            return {"baseline": "no figure of this run could be compared with the baseline"}
        rest = {
            name: text for name, text in comparison.regressions.items() if name not in self.found
        }
        return {name: f"regression: {name}: {text}" for name, text in rest.items()}

    def protect_baseline(
        self, report: Report, comparison: Comparison, outputs: dict[str, Path | None]
    ) -> None:
        """Only a run that passed, and left out nothing of the baseline, may take its place."""
        path = outputs["claims_json"]
        is_baseline = path and path.exists() and path.samefile(self.path)
        if is_baseline and (not report.ok or comparison.not_compared):
            outputs["claims_json"] = None
            report.notes.append("The baseline was kept, not overwritten by this run.")
