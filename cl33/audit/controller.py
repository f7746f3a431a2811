"""Runs in the controlling process: gathers the results, and decides how the run ends."""

from collections.abc import Generator
from typing import Any

import pytest

from cl33.audit import device_agreement, options
from cl33.audit.cases import Case
from cl33.audit.facts import Facts
from cl33.audit.gating import Gate
from cl33.audit.receipt import make_report
from cl33.audit.state import State
from cl33.catalogue import HEADLINE_PARTS, KINDS, MEASURING
from cl33.errors import AuditError
from cl33.report.render import write_outputs
from cl33.report.render.terminal import report_lines
from cl33.report.schema import BundleFacts, Omitted, Report, Row
from cl33.report.summary import decides_a_claim, part_of, strict_problems, summarise


class Controller:
    def __init__(self, config: pytest.Config, state: State, gate: Gate | None) -> None:
        self.config, self.state, self.gate = config, state, gate
        self.collected: dict[str, Case] = {}
        self.rows: dict[str, Row] = {}
        self.without_gpu: set[str] = set()
        self.facts = Facts()
        self.problems: list[str] = []
        self.lines: list[str] = []
        self.unannounced = set(HEADLINE_PARTS)

    def _note_collected(self, node_ids: list[str]) -> None:
        self.collected |= {case.row_id: case for case in map(self.state.case_of, node_ids) if case}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._note_collected([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._note_collected(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            cause = report.longreprtext.strip().splitlines()[-1]
            self.problems.append(f"collection failed: {cause}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        if getattr(report, "cl33_no_gpu", False) and (case := self.state.case_of(report.nodeid)):
            self.without_gpu.add(case.row_id)
        elif text := getattr(report, "cl33_row", None):
            row = Row.model_validate_json(text)
            self.rows[row.id] = row
            self.facts.absorb(Facts.model_validate_json(vars(report)["cl33_facts"]))
            if self.gate:
                self.gate.fail_if_regressed(report, row, self.facts)
        elif report.failed and (case := self.state.case_of(report.nodeid)):
            self.rows[case.row_id] = row = case.row("error", detail="its worker died")
            if self.gate:
                self.gate.fail_if_regressed(report, row, self.facts)
        yield
        if report.when == "teardown" and (case := self.state.case_of(report.nodeid)):
            self._announce_if_settled(case.claim.part)

    def _announce_if_settled(self, part: str) -> None:
        """Gives a headline verdict as soon as its last test has run, if more are to come."""
        reporter = self.config.pluginmanager.get_plugin("terminalreporter")
        if not reporter or part not in self.unannounced or self.config.option.quick:
            return
        done = self.rows.keys() | self.without_gpu
        due = [case for name, case in self.collected.items() if name not in done]
        if any(case.claim.part == part and case.kind == "measurement" for case in due):
            return
        self.unannounced.remove(part)
        so_far = Report(
            bundle=BundleFacts(name="", has_operators=self.state.bundle.has_operators),
            rows=list(self.rows.values()),
            slices=self.facts.slices,
            omitted=self._omitted({case.key for case in self.collected.values()}),
        )
        found = [one for one in summarise(so_far) if one.claim == part and one.rows]
        if found and any(case.kind in MEASURING for case in due):
            reporter.write(f" {part} so far: {found[0].verdict}\n", flush=True)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        result = yield
        if self.gate:
            self.gate.fail_the_rest(self._report())
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        result = yield
        outputs = {name: options.path_option(self.config, name) for name in options.OUTPUTS}
        wanted = self.gate or any(outputs.values())
        if self.config.option.collectonly or not (self.collected or wanted):
            return result
        report = self._report()
        if self.config.option.strict:  # This is pytest's own flag, which we take further.
            report.problems += strict_problems(report)
        comparison = self.gate.conclude(report, outputs) if self.gate else None
        try:
            write_outputs(report, *outputs.values())
        except AuditError as error:
            report.problems.append(str(error))
        self.lines = report_lines(report, self.config.get_verbosity() > 0, comparison)
        if not report.ok and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        yield  # pytest lists its failed tests first, so that our verdict ends the run.
        if self.lines:
            terminalreporter.section("claims")
            for line in self.lines:
                terminalreporter.write_line(line)

    def _report(self) -> Report:
        cases = self.state.cases
        places = {(case.key, case.device): place for place, case in enumerate(cases)}
        due = [case for name, case in self.collected.items() if name not in self.without_gpu]
        due.sort(key=lambda case: (places[case.key, case.device], case.variant))
        rows = [
            self.rows.get(case.row_id) or case.row("error", detail="the run ended before this test")
            for case in due
        ]
        rows.sort(key=lambda row: KINDS.index(row.kind))
        rows += filter(None, [device_agreement.agreement_row(rows)])

        problems = list(dict.fromkeys(self.problems))
        kinds = (self.rows.get(name, case).kind for name, case in self.collected.items())
        asked = any(kind in MEASURING for kind in kinds)
        could = any(case.kind in MEASURING for case in cases)
        measured = any(row.kind in MEASURING and row.measured is not None for row in rows)
        if (asked or not could or not rows) and not measured:
            problems.append("nothing was measured")

        ran = {(case.key, case.device) for case in due}
        left_out = [case.row_id for case in cases if (case.key, case.device) not in ran]
        report = make_report(self.config, self.state.bundle, rows, self.facts, problems, left_out)
        report.omitted = self._omitted({case.key for case in due})
        if self.without_gpu:
            report.notes.append(f"{len(self.without_gpu)} CUDA rows were skipped: there is no GPU")
        return report

    def _omitted(self, keys_run: set[str]) -> list[Omitted]:
        """Returns the entries that would have decided a claim, and ran on no device."""
        cases = {case.key: case for case in self.state.cases if case.key not in keys_run}
        return [
            Omitted(key=key, claim=row.claim, part=part_of(row), core=row.core)
            for key, case in cases.items()
            if decides_a_claim(row := case.row("unmeasured"))
        ]
