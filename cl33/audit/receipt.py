"""Assembles a run's results, and the facts about what it read, into a report."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from cl33.audit import options
from cl33.audit.facts import Facts, versions
from cl33.bundle.ledger import published_ledger, published_release
from cl33.bundle.release import PUBLISHED, differences_from_pins, has_release_names
from cl33.catalogue import MANIFEST_CLAIM
from cl33.report.schema import BundleFacts, CoverageEntry, Report, Row
from cl33.report.training_results import recorded_controls
from cl33.runtime.bundle import Bundle
from cl33.studies.task_results import grid_control


def make_report(
    config: pytest.Config,
    bundle: Bundle,
    rows: list[Row],
    facts: Facts,
    problems: list[str],
    left_out: list[str],
) -> Report:
    coverage = bundle.ledger.coverage or (
        published_ledger().coverage if bundle.has_operators else {}
    )
    report = Report(
        bundle=_bundle_facts(bundle, rows, facts.files),
        preview=bundle.settings.quick,
        rows=rows,
        coverage=[CoverageEntry(id=key, **entry.model_dump()) for key, entry in coverage.items()],
        training_controls=recorded_controls() if bundle.has_operators else None,
        grid_control=grid_control() if bundle.has_operators else {},
        resumed=dict(sorted(facts.resumed.items())),
        problems=problems,
        notes=sorted(facts.notes) + bundle.limitations(),
        left_out=left_out,
        bindings=dict(sorted(facts.bindings.items())),
        training=dict(sorted(facts.training.items())),
        slices=dict(sorted(facts.slices.items())),
        protocol=facts.protocol,
        passage=facts.passage,
        witness=dict(sorted(facts.witness.items())),
        command=options.repeat_command(config, bundle),
        environment=versions() | dict(sorted(facts.environment.items())),
    )
    return _without_local_paths(report, bundle, config.invocation_params.dir)


def _bundle_facts(bundle: Bundle, rows: list[Row], found: dict[str, str]) -> BundleFacts:
    tree = replace(bundle.tree, found=found)  # The workers of a parallel run did the hashing.
    differences = differences_from_pins(tree)
    damaged = any(row.claim == MANIFEST_CLAIM and row.verdict == "fail" for row in rows)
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
        has_operators=bundle.has_operators,
    )


def _without_local_paths(report: Report, bundle: Bundle, here: Path) -> Report:
    """Messages and scripts' output can name folders, and those can name the user."""
    folders = {
        bundle.tree.folder: bundle.name,
        bundle.ledger_path.parent: "…",
        here: ".",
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
