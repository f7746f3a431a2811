"""Makes each regression against the baseline one failed test, in JUnit and in pytest's tally."""

from pathlib import Path

import pytest

from cl33.audit import device_agreement, options
from cl33.audit.facts import Facts
from cl33.audit.state import State
from cl33.errors import AuditError
from cl33.report.gate import Comparison, compare, is_another_model, read_baseline, regression
from cl33.report.notation import visible
from cl33.report.schema import Report, Row

# With any of these, pytest runs no test and exits 0.
_LISTING_OPTIONS = ("collectonly", "showfixtures", "show_fixtures_per_test", "markers", "cacheshow")
NOTHING_COMPARED = "no measured figure of this run could be compared with the baseline"


class Gate:
    def __init__(self, config: pytest.Config, state: State, path: Path) -> None:
        self.config, self.state, self.path = config, state, path
        if config.option.quick:
            raise AuditError(f"{path}: --quick is a preview, and cannot be gated; leave one out")
        self.baseline = read_baseline(path, state.bundle.ledger.name)
        if any(getattr(config.option, name, None) for name in _LISTING_OPTIONS):
            raise AuditError(f"{path}: --baseline needs a run, and this command only lists things")
        for name in ("xmlpath", "log_file"):
            other = getattr(config.option, name, None)
            if other and self.is_baseline(config.invocation_params.dir / Path(other).expanduser()):
                raise AuditError(f"{path}: is the baseline, and pytest would write over it")
        self.earlier = {row.id: row for row in self.baseline.rows}
        self.in_one_line = is_another_model(self.baseline, state.bundle.tree.hashes)
        self.counted: set[str] = set()

    def is_baseline(self, path: Path) -> bool:
        return path.exists() and path.samefile(self.path)

    def fail_if_regressed(self, test: pytest.TestReport, row: Row, facts: Facts) -> None:
        """Changes the test's report before any other plugin has counted it."""
        if self.in_one_line or row.id not in self.earlier:
            return
        if found := regression(self.earlier[row.id], row, self.baseline.slices, facts.slices):
            self.counted.add(f"{row.id}: {found}")
            if not test.failed:
                test.outcome, test.when = "failed", "call"
                test.longrepr = visible(f"regression: {found}")
                vars(test)["cl33_verdict"] = "regression"

    def compare(self, report: Report) -> Comparison:
        keys = {device_agreement.KEY, *(case.key for case in self.state.cases)}
        core = {device_agreement.KEY, *(case.key for case in self.state.cases if case.core)}
        return compare(self.baseline, report, keys, core)

    def fail_the_rest(self, report: Report) -> None:
        """Adds a failed test for each regression that has none, such as a deleted entry."""
        comparison = self.compare(report)
        lines = [line for line in comparison.regressions if line not in self.counted]
        if not (comparison.regressions or comparison.compared):
            lines.append(NOTHING_COMPARED)
        for line in lines:
            name = f"gate[{ascii(line.partition(': ')[0].partition(' (')[0])[1:-1]}]"
            test = pytest.TestReport(
                f"{self.path.name}::{name}",
                (self.path.name, None, name),
                {},
                "failed",
                visible(f"regression: {line}"),
                "call",
                cl33_verdict="regression",
            )
            self.config.hook.pytest_runtest_logreport(report=test)

    def conclude(self, report: Report, outputs: dict[str, Path | None]) -> Comparison:
        """Adds the gate's findings to the report, and drops any output that must not be written."""
        comparison = self.compare(report)
        if count := len(comparison.regressions):
            report.problems.append(f"{count} regression{'s' * (count > 1)} against the baseline")
        elif not comparison.compared:
            report.problems.append(NOTHING_COMPARED)
        report.notes += [f"regression: {line}" for line in comparison.regressions]
        # Only the JSON of a run that passed, and left nothing out, may take the baseline's place.
        may_replace = report.ok and not comparison.not_compared
        for name, path in outputs.items():
            if path and self.is_baseline(path) and not (may_replace and name == "claims_json"):
                outputs[name] = None
                report.notes.append("the baseline was kept, not overwritten by this run")
        return comparison


def open_gate(config: pytest.Config, state: State) -> Gate | None:
    path = options.path_option(config, "baseline")
    return Gate(config, state, path) if path else None
