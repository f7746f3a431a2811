"""Runs in the controlling process: gathers the results, and makes the checks of the whole run.

Whatever fails a run is a failed test, so that the terminal, JUnit and the exit code agree.
"""

from collections.abc import Generator
from typing import Any

import pytest

from cl33.audit import options
from cl33.audit.collection import item_case
from cl33.audit.receipt import make_report, repeat_command, without_local_paths
from cl33.audit.state import Facts, Plan, State
from cl33.audit.verdicts import summarise
from cl33.catalogue import HEADLINE_PARTS, MEASURING
from cl33.errors import AuditError, visible
from cl33.report import gate
from cl33.report.contents import terminal_lines, write_outputs
from cl33.report.schema import Report, Row
from cl33.report.wording import VERDICTS


class Controller:
    def __init__(self, config: pytest.Config, state: State) -> None:
        self.config, self.state = config, state
        self.plan, self.facts = state.plan({}), Facts()
        self.rows: dict[str, Row | None] = {}  # By node id. None stands for a lack of a GPU.
        self.problems: list[str] = []  # pytest has counted each of these as a failure.
        self.unannounced = set(HEADLINE_PARTS)

    def take_plan(self, text: str) -> None:
        self.plan = Plan.model_validate_json(text)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        channel, baseline = node.gateway.newchannel(), self.state.baseline
        channel.setcallback(self.take_plan)
        node.workerinput["cl33_channel"] = channel
        node.workerinput["cl33_baseline"] = baseline and baseline.model_dump_json()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Tests are ordered by claim, so a line for each file would fill the screen."""
        reporter = self.config.pluginmanager.get_plugin("terminalreporter")
        if reporter and all(map(item_case, session.items)):
            reporter.showfspath = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            cause = report.longreprtext.strip().splitlines()[-1]
            self.problems.append(f"collection failed: {cause}")

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name, sent = report.nodeid, vars(report)
        if sent.get("cl33_no_gpu"):
            self.rows[name] = None
        elif "cl33_row" in sent:
            self.rows[name] = Row.model_validate_json(sent["cl33_row"])
            self.facts.absorb(Facts.model_validate_json(sent["cl33_facts"]))
        elif report.failed and name not in self.plan.tests and "cl33_of_the_run" not in sent:
            self.problems.append(f"{name} failed")
        if report.when == "teardown" and name in self.plan.tests:
            self._announce_if_settled(self.plan.tests[name].part)

    def _announce_if_settled(self, part: str) -> None:
        """Gives a claim's verdict as soon as its last test has run, if long ones are to come."""
        reporter = self.config.pluginmanager.get_plugin("terminalreporter")
        if not reporter or part not in self.unannounced or self.config.option.quick:
            return
        due = [row for name, row in self.plan.tests.items() if name not in self.rows]
        if any(row.part == part and row.kind == "measurement" for row in due):
            return
        self.unannounced.remove(part)
        if any(row.kind in MEASURING for row in due):
            report = self._report()
            report.rows = list(filter(None, self.rows.values()))
            for one in summarise(report):
                if one.claim == part and one.rows and one.verdict in VERDICTS:
                    reporter.write(f" {part} so far: {VERDICTS[one.verdict]}\n", flush=True)

    def _report(self) -> Report:
        rows = [self.rows.get(name, not_run) for name, not_run in self.plan.tests.items()]
        report = make_report(self.config, self.state.bundle, self.plan, rows, self.facts)
        report.problems = list(dict.fromkeys(self.problems))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        outputs = {name: options.path_option(self.config, name) for name in options.OUTPUTS}
        wanted = self.plan.tests or self.state.baseline or any(outputs.values())
        if self.config.option.collectonly or not (wanted or self.state.only is not None):
            return
        report = self._report()
        if agreement := gate.device_agreement(report.rows):
            report.rows.append(agreement)
            self._add_test(session, agreement.id, agreement.detail)
        for name, problem in self._check_the_whole(report).items():
            self._add_problem(session, report, name, problem)
        # Only a run that passed, and left out nothing of the baseline, may take its place.
        json, baseline = outputs["claims_json"], options.path_option(self.config, "baseline")
        is_whole = report.ok and not (report.comparison and report.comparison.not_compared)
        if json and baseline and json.exists() and json.samefile(baseline) and not is_whole:
            outputs["claims_json"] = None
            report.notes.append("The baseline was kept, not overwritten by this run.")
        self.state.receipt = report = without_local_paths(report, self.config, self.state.bundle)
        try:
            write_outputs(report, *outputs.values())
        except AuditError as error:
            self._add_problem(session, report, "reports", str(error))
        harmless = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if not report.ok and session.exitstatus in harmless:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _check_the_whole(self, report: Report) -> dict[str, str]:
        """Judges the claims, and returns what fails the run though no test has failed for it."""
        problems = {}
        asked = any(row.kind in MEASURING for row in self.plan.tests.values())
        could = any(row.kind in MEASURING for row in self.plan.entries)
        measuring = [row for row in report.rows if row.kind in MEASURING]
        gave = any(row.measured is not None or row.meets_claim is not None for row in measuring)
        if (asked or not could or not report.rows) and not gave and report.ok:
            problems["measured"] = "nothing was measured"
        if baseline := self.state.baseline:
            core = {row.key: row.core for row in self.plan.entries}
            report.comparison = gate.compare(baseline, report, core)
            report.comparison.baseline = self.config.option.baseline.name
            report.comparison.accept = repeat_command(self.config, accepting=baseline)
            problems |= gate.failures_without_a_test(report)
        report.summary = summarise(report)
        for one in report.summary if self.config.option.strict else ():
            if one.verdict in ("does not hold", "not settled"):
                problems[one.claim] = f"--strict: {one.claim} is {VERDICTS[one.verdict]}"
        return problems

    def _add_problem(self, session: pytest.Session, report: Report, name: str, text: str) -> None:
        report.problems.append(visible(text))
        self._add_test(session, name, visible(text))

    def _add_test(self, session: pytest.Session, name: str, failure: str) -> None:
        name = f"run[{visible(name)}]"
        outcome: Any = "failed" if failure else "passed"
        place = ("cl33", None, name)
        test = pytest.TestReport(f"cl33::{name}", place, {}, outcome, failure, "call")
        vars(test)["cl33_of_the_run"] = True
        session.testscollected += 1
        self.config.hook.pytest_runtest_logreport(report=test)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        if not (report := self.state.receipt):
            return (yield)
        # One failed download is an error in fifty tests. The summary gives each such cause once.
        errors = terminalreporter.stats.get("error", [])
        counted = list(errors)
        errors[:] = [one for one in errors if not getattr(one, "cl33_is_told", False)]
        yield  # pytest lists its failed tests first, so that the claims end the run.
        errors[:] = counted
        if report.comparison:  # The files are written, so the screen can have the whole paths.
            report.comparison.accept = repeat_command(self.config, self.state.baseline, False)
        terminalreporter.section("claims")
        for line in terminal_lines(report, self.config.get_verbosity() > 0):
            terminalreporter.write_line(line)
