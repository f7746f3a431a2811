"""Runs in the controlling process: gathers the results, and decides how the run ends.

Whatever fails a run is a failed test, so that the terminal, JUnit and the exit code agree.
"""

from collections.abc import Generator
from typing import Any

import pytest

from cl33.audit import options
from cl33.audit.device_agreement import agreement_row
from cl33.audit.facts import Facts
from cl33.audit.gating import Gate
from cl33.audit.outcomes import set_outcome
from cl33.audit.plan import Plan
from cl33.audit.receipt import make_report, without_local_paths
from cl33.audit.state import State
from cl33.audit.verdicts import summarise
from cl33.catalogue import HEADLINE_PARTS, KINDS, MEASURING
from cl33.errors import AuditError
from cl33.report.gate import Comparison
from cl33.report.notation import visible
from cl33.report.render import words, write_outputs
from cl33.report.render.terminal import report_lines
from cl33.report.schema import Omitted, Report, Row


class Controller:
    def __init__(self, config: pytest.Config, state: State, gate: Gate | None) -> None:
        self.config, self.state, self.gate = config, state, gate
        self.plan = Plan.of(state, [])
        self.rows: dict[str, Row] = {}  # By node id.
        self.without_gpu: set[str] = set()
        self.facts = Facts()
        self.problems: list[str] = []  # pytest has counted each of these as a failure.
        self.lines: list[str] = []
        self.unannounced = set(HEADLINE_PARTS)

    def take_plan(self, text: str) -> None:
        self.plan = Plan.model_validate_json(text)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        channel = node.gateway.newchannel()
        channel.setcallback(self.take_plan)
        node.workerinput.update(cl33_channel=channel, cl33_gated=list(self.state.gated))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            cause = report.longreprtext.strip().splitlines()[-1]
            self.problems.append(f"collection failed: {cause}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        """Sees each report before any other plugin has counted it."""
        name, sent = report.nodeid, vars(report)
        if sent.get("cl33_no_gpu"):
            self.without_gpu.add(name)
        elif "cl33_row" in sent:
            self.rows[name] = row = Row.model_validate_json(sent["cl33_row"])
            self.facts.absorb(Facts.model_validate_json(sent["cl33_facts"]))
            if self.gate and self.gate.regressed(row, self.facts):
                set_outcome(report, self.gate.marked(row))
        elif report.failed and name in self.plan.tests:
            self.rows[name] = self.plan.tests[name].model_copy(update={"detail": "its worker died"})
            set_outcome(report, self.rows[name])
        elif report.failed and "cl33_of_the_run" not in sent:
            self.problems.append(f"{name} failed")
        if report.when == "teardown" and name in self.rows:
            row = self.gate.marked(self.rows[name]) if self.gate else self.rows[name]
            measured = "" if row.measured is None else repr(row.measured)
            shown = {"verdict": row.verdict, "measured": measured, "expected": row.expected}
            report.user_properties += [(key, visible(text)) for key, text in shown.items()]
        yield
        if report.when == "teardown" and name in self.plan.tests:
            self._announce_if_settled(self.plan.tests[name].part)

    def _announce_if_settled(self, part: str) -> None:
        """Gives a claim's verdict as soon as its last test has run, if long ones are to come."""
        reporter = self.config.pluginmanager.get_plugin("terminalreporter")
        if not reporter or part not in self.unannounced or self.config.option.quick:
            return
        done = self.rows.keys() | self.without_gpu
        due = [row for name, row in self.plan.tests.items() if name not in done]
        if any(row.part == part and row.kind == "measurement" for row in due):
            return
        self.unannounced.remove(part)
        if any(row.kind in MEASURING for row in due):
            report = self._report()
            report.rows = list(self.rows.values())
            for one in summarise(report):
                if one.claim == part and one.rows and one.verdict in words.VERDICTS:
                    reporter.write(f" {part} so far: {words.VERDICTS[one.verdict]}\n", flush=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        outputs = {name: options.path_option(self.config, name) for name in options.OUTPUTS}
        wanted = self.plan.tests or self.gate or any(outputs.values())
        if self.config.option.collectonly or not wanted:
            return
        report = self._report()
        if agreement := agreement_row(report.rows):
            report.rows.append(agreement)
            self._add_test(session, agreement)
        comparison = self._conclude(session, report)
        if self.gate and comparison:
            self.gate.protect_baseline(report, comparison, outputs)
        report = without_local_paths(report, self.config, self.state.bundle)
        try:
            write_outputs(report, *outputs.values())
        except AuditError as error:
            self._add_problem(session, report, "reports", str(error))
        self.lines = report_lines(report, self.config.get_verbosity() > 0, comparison)
        harmless = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if not report.ok and session.exitstatus in harmless:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _conclude(self, session: pytest.Session, report: Report) -> Comparison | None:
        """Makes the checks that are about the whole run, and judges the claims."""
        problems = {}
        asked = any(row.kind in MEASURING for row in self.plan.tests.values())
        could = any(row.kind in MEASURING for row in self.plan.entries)
        measuring = [row for row in report.rows if row.kind in MEASURING]
        gave = any(row.measured is not None or row.meets_claim is not None for row in measuring)
        if (asked or not could or not report.rows) and not gave and report.ok:
            problems["measured"] = "nothing was measured"
        comparison = self.gate.compare(report, self.plan.entries) if self.gate else None
        if self.gate and comparison:
            problems |= self.gate.uncounted(comparison)
            report.rows = list(map(self.gate.marked, report.rows))
        report.summary = summarise(report)
        for one in report.summary if self.config.option.strict else ():
            if one.verdict in ("does not hold", "not settled"):
                problems[one.claim] = f"--strict: {one.claim} is {words.VERDICTS[one.verdict]}"
        for name, problem in problems.items():
            self._add_problem(session, report, name, problem)
        return comparison

    def _add_problem(self, session: pytest.Session, report: Report, name: str, text: str) -> None:
        report.problems.append(visible(text))
        self._add_test(session, Row(id=name, claim=name, verdict="fail", detail=visible(text)))

    def _add_test(self, session: pytest.Session, row: Row) -> None:
        name = f"run[{visible(row.id)}]"
        test = pytest.TestReport(
            f"cl33::{name}", ("cl33", None, name), {}, "passed", None, "call", cl33_of_the_run=True
        )
        set_outcome(test, row)
        session.testscollected += 1
        self.config.hook.pytest_runtest_logreport(report=test)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        # One failed download is an error in fifty tests. The summary gives each such cause once.
        errors = terminalreporter.stats.get("error", [])
        counted = list(errors)
        if self.lines:
            errors[:] = [one for one in errors if not _is_told_in_summary(one)]
        yield  # pytest lists its failed tests first, so that the claims end the run.
        errors[:] = counted
        if self.lines:
            terminalreporter.section("claims")
            for line in self.lines:
                terminalreporter.write_line(line)

    def _report(self) -> Report:
        plan = self.plan
        places = {(row.key, row.device): place for place, row in enumerate(plan.entries)}
        due = [name for name in plan.tests if name not in self.without_gpu]
        rows = [self.rows.get(name) or plan.tests[name] for name in due]
        rows.sort(key=lambda row: (KINDS.index(row.kind), places[row.key, row.device], row.variant))
        ran, keys = {(row.key, row.device) for row in rows}, {row.key for row in rows}
        unselected = {row.key: row for row in plan.entries if row.key not in keys}

        report = make_report(self.config, self.state.bundle, rows, self.facts)
        report.needs, report.problems = plan.needs, list(dict.fromkeys(self.problems))
        report.left_out = [row.id for row in plan.entries if (row.key, row.device) not in ran]
        report.is_selection = not unselected.keys() <= plan.unrequested
        report.omitted = [
            Omitted(key=row.key, claim=row.claim, part=row.part, core=row.core)
            for row in unselected.values()
            if row.kind in ("measurement", "experiment") and row.bears_on_claim
        ]
        if self.without_gpu:
            report.notes.append(f"No GPU: {len(self.without_gpu)} CUDA tests skipped.")
        return report


def _is_told_in_summary(error: pytest.TestReport) -> bool:
    """A crash has a traceback as well, which only pytest prints."""
    return "cl33_row" in vars(error) and isinstance(error.longrepr, str)
