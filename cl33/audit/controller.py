"""Runs in the controlling process: gathers the rows, and decides how the run ends."""

import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from cl33.audit import device_agreement, options
from cl33.audit.cases import Case
from cl33.audit.facts import Facts, versions
from cl33.audit.state import State
from cl33.bundle.ledger import published_ledger, published_release
from cl33.bundle.release import PUBLISHED, differences_from_pins, has_release_names
from cl33.errors import AuditError
from cl33.report.gate import Comparison, compare
from cl33.report.render import write_outputs
from cl33.report.render.terminal import comparison_lines, report_lines
from cl33.report.schema import KINDS, MEASURING, BundleFacts, CoverageEntry, Report, Row
from cl33.report.training_results import recorded_controls


class Controller:
    def __init__(self, config: pytest.Config, state: State, baseline: Report | None) -> None:
        self.config, self.state, self.baseline = config, state, baseline
        self.collected: dict[str, Case] = {}
        self.rows: dict[str, Row] = {}
        self.without_gpu: set[str] = set()
        self.facts = Facts()
        self.problems: list[str] = []
        self.lines: list[str] = []

    def _note_collected(self, node_ids: list[str]) -> None:
        self.collected |= {case.row_id: case for case in map(self.state.case_of, node_ids) if case}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._note_collected([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._note_collected(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.problems.append(
                f"collection failed: {report.longreprtext.strip().splitlines()[-1]}"
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if getattr(report, "cl33_no_gpu", False) and (case := self.state.case_of(report.nodeid)):
            self.without_gpu.add(case.row_id)
        elif text := getattr(report, "cl33_row", None):
            row = Row.model_validate_json(text)
            self.rows[row.id] = row
            self.facts.absorb(Facts.model_validate_json(vars(report)["cl33_facts"]))
        elif report.failed and (case := self.state.case_of(report.nodeid)):
            self.rows[case.row_id] = case.row("error", detail="its worker died")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        result = yield
        wanted = self.baseline or any(self.config.getoption(name) for name in options.OUTPUTS)
        if self.config.option.collectonly or not (self.collected or wanted):
            return result
        report = self._report()
        outputs = {name: options.path_option(self.config, name) for name in options.OUTPUTS}
        comparison = self._gate(report, outputs) if self.baseline else None
        try:
            write_outputs(report, *outputs.values())
        except AuditError as error:
            report.problems.append(str(error))
        self.lines = report_lines(report) + (comparison_lines(comparison) if comparison else [])
        if not report.ok and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        return result

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.lines:
            terminalreporter.section("claims")
            for line in self.lines:
                terminalreporter.write_line(line)

    def _gate(self, report: Report, outputs: dict[str, Path | None]) -> Comparison:
        assert self.baseline
        keys = {device_agreement.KEY, *(case.key for case in self.state.cases)}
        comparison = compare(self.baseline, report, keys)
        if comparison.regressions:
            report.problems.append(
                f"{len(comparison.regressions)} regressions against the baseline"
            )
        elif not comparison.compared and any(row.kind in MEASURING for row in report.rows):
            report.problems.append("no measurement of this run has a row in the baseline")
        report.notes += [f"regression: {line}" for line in comparison.regressions]
        baseline_path = options.path_option(self.config, "baseline")
        # A run that failed, or left some of the baseline's rows out, must not take its place.
        keep = not report.ok or comparison.not_compared
        for name, path in outputs.items():
            is_baseline = path and baseline_path and path.resolve() == baseline_path.resolve()
            if is_baseline and (keep or name != "claims_json"):
                outputs[name] = None
                report.notes.append("the baseline was kept, not overwritten by this run")
        return comparison

    def _report(self) -> Report:
        state, facts = self.state, self.facts
        bundle = state.bundle
        due_ids = self.collected.keys() - self.without_gpu
        due = [case for case in state.cases if case.row_id in due_ids]
        rows = [
            self.rows.get(case.row_id) or case.row("error", detail="the run ended before this row")
            for case in sorted(due, key=lambda case: KINDS.index(case.kind))
        ]
        rows += filter(None, [device_agreement.agreement_row(rows)])
        problems = list(dict.fromkeys(self.problems))
        asked = any(case.kind in MEASURING for case in self.collected.values())
        could = any(case.kind in MEASURING for case in state.cases)
        measured = any(row.kind in MEASURING and row.measured is not None for row in rows)
        if (asked or not could or not rows) and not measured:
            problems.append("nothing was measured")
        report = Report(
            bundle=self._bundle_facts(rows),
            rows=rows,
            coverage=[
                CoverageEntry(id=key, **entry.model_dump())
                for key, entry in (bundle.ledger.coverage or published_ledger().coverage).items()
            ],
            training_controls=recorded_controls(),
            resumed=dict(sorted(facts.resumed.items())),
            problems=problems,
            notes=self._notes(),
            left_out=[case.row_id for case in state.cases if case.row_id not in due_ids],
            bindings=dict(sorted(facts.bindings.items())),
            slices=dict(sorted(facts.slices.items())),
            protocol=facts.protocol,
            passage=facts.passage,
            witness=dict(sorted(facts.witness.items())),
            command=options.repeat_command(self.config, bundle),
            environment=versions() | dict(sorted(facts.environment.items())),
        )
        return self._without_local_paths(report)

    def _bundle_facts(self, rows: list[Row]) -> BundleFacts:
        bundle = self.state.bundle
        tree, found = bundle.tree, self.facts.files
        tree.found |= found
        differences = differences_from_pins(tree)
        damaged = any(row.claim == "integrity.manifest" and row.verdict == "fail" for row in rows)
        weights_read = any(name.endswith(".pt") for name in found)
        pinned = has_release_names(tree) and weights_read and not differences and not damaged
        release = published_release() if pinned or bundle.name == PUBLISHED else None
        return BundleFacts(
            name=bundle.name,
            ledger=bundle.ledger.name,
            ledger_sha256=bundle.ledger_sha256,
            is_published_release=pinned,
            repository=release.repository if release else None,
            revision=release.revision if release else None,
            files=dict(sorted(found.items())),
            unchecked=sorted(tree.hashes.keys() - found.keys()),
            differences_from_pins=differences,
        )

    def _notes(self) -> list[str]:
        ledger = self.state.bundle.ledger
        notes = sorted(self.facts.notes)
        if self.without_gpu:
            notes.append(f"{len(self.without_gpu)} CUDA rows were skipped: there is no GPU")
        if not any(entry.probe for entry in ledger.checkpoints.values()):
            notes.append("this bundle has no probe, so only Claim 1 is audited")
        claims = {entry.claim for entry in ledger.rows.values()}
        if absent := sorted(
            {"bottleneck.floor", "bottleneck.no_bypass", "bottleneck.causal"} - claims
        ):
            notes.append(f"the ledger has no row for {', '.join(absent)}: Claim 1 is not settled")
        return notes

    def _without_local_paths(self, report: Report) -> Report:
        """Messages and scripts' output can name folders, and those can name the user."""
        bundle = self.state.bundle
        folders = {
            bundle.tree.folder: bundle.name,
            bundle.ledger_path.parent: "…",
            self.config.invocation_params.dir: ".",
            Path.home(): "~",
            Path(tempfile.gettempdir()): "…",
        }

        def scrubbed(text: str) -> str:
            for folder in sorted(filter(None, folders), key=lambda path: -len(str(path))):
                if folder.parent != folder:
                    text = text.replace(f"{folder / '_'}"[:-1], f"{folders[folder]}/")
            return text

        for row in report.rows:
            row.detail = scrubbed(row.detail)
        report.problems = list(map(scrubbed, report.problems))
        report.witness = {name: scrubbed(text) for name, text in report.witness.items()}
        return report
