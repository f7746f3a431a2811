"""Assembles a run's results, what it read and the command that repeats it into a report."""

import platform
import re
import shlex
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from cl33 import __version__, paths
from cl33.audit.options import bundle_option
from cl33.audit.state import Facts, Plan
from cl33.bundle.ledger import published_ledger, published_release
from cl33.bundle.privacy import with_each_text, without_folders
from cl33.bundle.release import PUBLISHED, differences_from_pins, has_release_names
from cl33.catalogue import KINDS, MANIFEST_CLAIM, STUDIES
from cl33.errors import escaped
from cl33.report.schema import BundleFacts, CoverageEntry, Omitted, Report, Row
from cl33.report.training_results import recorded_controls
from cl33.runtime.bundle import Bundle

LIBRARIES = ("torch", "numpy", "scipy", "transformers", "datasets", "huggingface_hub", "pytest")
# The options that decide a result.
_PATHS = ("ledger", "adapter", "wikitext", "peer")
_FLAGS = ("trust_code", "witness", "slow_controls", "bits_per_byte", "exhaustive", "quick")


def make_report(
    config: pytest.Config, bundle: Bundle, plan: Plan, results: list[Row | None], facts: Facts
) -> Report:
    """In `results`, None stands for a test that was skipped for lack of a GPU."""
    places = {(row.key, row.device): place for place, row in enumerate(plan.entries)}
    rows = list(filter(None, results))
    rows.sort(key=lambda row: (KINDS.index(row.kind), places[row.key, row.device], row.variant))
    ran, keys = {(row.key, row.device) for row in rows}, {row.key for row in rows}
    unselected = {row.key: row for row in plan.entries if row.key not in keys}
    paper, coverage = bundle.ledger.paper, bundle.ledger.coverage
    if bundle.has_operators and not (paper or coverage):
        coverage = published_ledger().coverage
    report = Report(
        needs=plan.needs,
        bundle=_bundle_facts(bundle, rows, facts.files),
        paper=paper.citation if paper else "",
        preview=bundle.settings.quick,
        rows=rows,
        coverage=[CoverageEntry(id=key, **entry.model_dump()) for key, entry in coverage.items()],
        resumed=dict(sorted(facts.resumed.items())),
        notes=sorted(facts.notes) + bundle.limitations(),
        left_out=[row.id for row in plan.entries if (row.key, row.device) not in ran],
        is_selection=not unselected.keys() <= plan.unrequested,
        omitted=[
            Omitted(key=row.key, claim=row.claim, part=row.part, core=row.core)
            for row in unselected.values()
            if row.kind in ("measurement", "experiment") and row.bears_on_claim
        ],
        bindings=dict(sorted(facts.bindings.items())),
        training=dict(sorted(facts.training.items())),
        slices=dict(sorted(facts.slices.items())),
        protocol=facts.protocol,
        passage=facts.passage,
        witness=dict(sorted(facts.witness.items())),
        command=repeat_command(config),
        environment=versions() | dict(sorted(facts.environment.items())),
    )
    if skipped := len(results) - len(rows):
        report.notes.append(f"No GPU: {skipped} CUDA tests skipped.")
    if bundle.has_operators and any(row.kind in STUDIES for row in rows):
        from cl33.studies.task_files import grid_control

        report.training_controls, report.grid_control = recorded_controls(), grid_control()
    return report


def versions() -> dict[str, str]:
    found = {"cl33": __version__, "python": platform.python_version(), "platform": sys.platform}
    return found | {library: metadata.version(library) for library in LIBRARIES}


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
        is_published_ledger=bundle.has_published_ledger,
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
    data = report.model_dump()
    messages = [(data, key) for key in ("problems", "notes", "bindings", "witness", "resumed")]
    messages += [(row, key) for row in data["rows"] for key in ("detail", "caution", "regression")]
    cleaned = without_folders([owner[key] for owner, key in messages], names)
    for (owner, key), message in zip(messages, cleaned, strict=True):
        owner[key] = message
    return Report.model_validate(with_each_text(data, escaped))  # A name may not be UTF-8.


def repeat_command(
    config: pytest.Config, accepting: Report | None = None, is_stored: bool = True
) -> str:
    """With `accepting`, it writes that baseline again. One that is stored names no home folder."""
    option, here = config.option, config.invocation_params.dir

    def path(typed: object) -> str:
        return _quoted_path(str(typed), here) if is_stored else shlex.quote(str(typed))

    ours, theirs = [], []
    for word in config.args:
        name, separator, test = word.partition("::")
        if (place := (here / name).resolve()).is_relative_to(claims := paths.CLAIMS.resolve()):
            ours.append(Path("claims", place.relative_to(claims)).as_posix() + separator + test)
        else:
            theirs.append(path(name) + (separator and shlex.quote(separator + test)))
    words = ["cl33 audit" if ours else "pytest -p cl33.audit.plugin"]
    words += [] if ours == ["claims"] else map(shlex.quote, ours)
    words += [*theirs, "--bundle", path(bundle_option(config))]
    for name in _PATHS:
        words += [f"--{name}", path(value)] if (value := getattr(option, name)) else []
    flags = (name for name in (*_FLAGS, "strict") if getattr(option, name))
    words += [f"--{name.replace('_', '-')}" for name in flags]
    has_studies = accepting and any(row.kind in STUDIES for row in accepting.rows)
    words += ["--studies"] if option.studies or has_studies else []
    if option.baseline:
        words += ["--claims-json" if accepting else "--baseline", path(option.baseline)]
    settings = {"--batch-rows": [option.batch_rows], "-k": [option.keyword]}
    settings |= {"-m": [option.markexpr], "--device": option.device, "--deselect": option.deselect}
    for flag, values in settings.items():
        words += [f"{flag} {shlex.quote(str(value))}" for value in values or () if value]
    words += [f"--ignore {path(value)}" for value in option.ignore or ()]
    return " ".join(words)


def _quoted_path(typed: str, here: Path) -> str:
    """An absolute path can hold a user's name, so it is given from here or from the home folder.

    Of a path that lies under neither, only the last part is kept.
    """
    path = Path(typed).expanduser() if re.match(r"~[/\\]", typed) else Path(typed)
    if not path.is_absolute():
        return shlex.quote(typed)
    if path.is_relative_to(here) and not Path.home().is_relative_to(here):
        return shlex.quote(path.relative_to(here).as_posix())
    if path.is_relative_to(Path.home()):
        return "~/" + shlex.quote(path.relative_to(Path.home()).as_posix())
    return shlex.quote(f"…/{path.name}")
