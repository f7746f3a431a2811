"""Assembles a run's results, and the facts about what it read, into a report."""

from dataclasses import replace
from pathlib import Path

import pytest

from cl33.audit.facts import Facts, versions
from cl33.audit.options import bundle_option
from cl33.audit.repeat import repeat_command
from cl33.bundle.ledger import published_ledger, published_release
from cl33.bundle.privacy import without_folders
from cl33.bundle.release import PUBLISHED, differences_from_pins, has_release_names
from cl33.catalogue import MANIFEST_CLAIM, STUDIES
from cl33.report.schema import BundleFacts, CoverageEntry, Report, Row
from cl33.report.training_results import recorded_controls
from cl33.runtime.bundle import Bundle


def make_report(config: pytest.Config, bundle: Bundle, rows: list[Row], facts: Facts) -> Report:
    paper, coverage = bundle.ledger.paper, bundle.ledger.coverage
    if bundle.has_operators and not (paper or coverage):
        coverage = published_ledger().coverage
    report = Report(
        bundle=_bundle_facts(bundle, rows, facts.files),
        paper=paper.citation if paper else "",
        preview=bundle.settings.quick,
        rows=rows,
        coverage=[CoverageEntry(id=key, **entry.model_dump()) for key, entry in coverage.items()],
        resumed=dict(sorted(facts.resumed.items())),
        notes=sorted(facts.notes) + bundle.limitations(),
        bindings=dict(sorted(facts.bindings.items())),
        training=dict(sorted(facts.training.items())),
        slices=dict(sorted(facts.slices.items())),
        protocol=facts.protocol,
        passage=facts.passage,
        witness=dict(sorted(facts.witness.items())),
        command=repeat_command(config, str(bundle_option(config))),
        environment=versions() | dict(sorted(facts.environment.items())),
    )
    if bundle.has_operators and any(row.kind in STUDIES for row in rows):
        from cl33.studies.task_results import grid_control

        report.training_controls, report.grid_control = recorded_controls(), grid_control()
    return report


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
        is_published_ledger=bundle.ledger == published_ledger(),
        is_published_release=pinned,
        repository=release.repository if release else None,
        revision=release.revision if release else None,
        files=dict(sorted(found.items())),
        unchecked=sorted(tree.hashes.keys() - found.keys()),
        differences_from_pins=differences,
        has_operators=bundle.has_operators,
    )


def without_local_paths(report: Report, config: pytest.Config, bundle: Bundle) -> Report:
    """Messages and scripts' output can name folders, and those can name the user."""
    names = {bundle.ledger_path.parent: "…", bundle.tree.folder: bundle.name}
    if (peer := Path(config.option.peer or ".").expanduser()).is_absolute():
        names[peer] = f"…/{peer.name}"
    cleaned = without_folders(report.model_dump(exclude={"passage"}), names)
    return Report.model_validate(cleaned | {"passage": report.passage})  # It is the slice's text.
