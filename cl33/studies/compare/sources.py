"""Turns what a user names for a comparison into runs: reports, bundles and checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cl33.bundle.damage import WEIGHT_SUFFIXES
from cl33.bundle.folders import beside
from cl33.bundle.ledger import Ledger
from cl33.bundle.manifest import LEDGER, MANIFEST, files_to_list
from cl33.bundle.release import PUBLISHED, REFERENCE, has_release_names
from cl33.bundle.settings import Settings
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import STEPS, File, Tree
from cl33.errors import AuditError
from cl33.report.files import read_report
from cl33.report.schema import Report
from cl33.runtime.bundle import Bundle
from cl33.studies.compare.comparison import CURVES, different_slices
from cl33.studies.compare.runs import Run

# A checkpoint has no ledger, so these are its figures.
CHECKPOINT_FIGURES = (*CURVES.values(), ("bottleneck.ops_off_ppl", None))


@dataclass(frozen=True)
class Measuring:
    """How to measure. `figures_of` runs a bundle's tests, and `rows` replaces its frozen slice."""

    figures_of: Callable[[Bundle], Report]
    settings: Settings
    rows: Path | None


@dataclass(frozen=True)
class _Source:
    """Something that has been found and checked, and not yet measured."""

    slices: set[str]  # Their hashes.
    measure: Callable[[], Run]


def read_runs(words: list[str], how: Measuring) -> list[Run]:
    """Each word is a path, or GROUP=PATH[,PATH…]. All are checked before any is measured."""
    named = [pair for word in words for pair in with_group(word)]
    sources = [_source(name, group, how) for name, group in named]
    if all(one.slices for one in sources) and not set.intersection(*(s.slices for s in sources)):
        raise different_slices(", ".join(name for name, _ in named))
    return [source.measure() for source in sources]


def with_group(word: str) -> list[tuple[str, str | None]]:
    group, _, paths = word.partition("=")
    if not (group and paths) or Path(word).exists():
        return [(word, None)]
    return [(path, group) for path in ([paths] if Path(paths).exists() else paths.split(","))]


def _source(name: str, group: str | None, how: Measuring) -> _Source:
    path = Path(name)
    if name not in (REFERENCE, PUBLISHED) and not path.exists():
        raise AuditError(f"{name}: no such bundle, checkpoint or report")
    if path.is_file() and not name.endswith(WEIGHT_SUFFIXES):
        report = read_report(path)
        return _Source(
            {one.sha256 for one in report.slices.values()}, lambda: Run(name, report, group)
        )
    if path.is_file():
        file, rows = File.loose(path), _rows_for(path, how)
        return _Source({rows.sha256}, partial(_checkpoint_run, name, file, rows, how, group))
    if name in (REFERENCE, PUBLISHED) or (path / LEDGER).exists() or _is_a_release(path):
        return _bundle_source(name, group, how)
    return _unfrozen_source(name, group, how)


def _is_a_release(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and has_release_names(Tree.of_folder(folder))


def _rows_for(checkpoint: Path, how: Measuring) -> Slice:
    """Takes the slice that was given, or else the only one in the checkpoint's bundle."""
    home = checkpoint.parent if checkpoint.parent.name == STEPS else checkpoint
    found = [how.rows] if how.rows else beside(home, "*.npy")
    if len(found) != 1:
        cause = f"{len(found) or 'no'} slices lie beside it"
        raise AuditError(f"{checkpoint}: {cause}; name one with --slice")
    return read_slice(File.loose(found[0]).verified(), found[0].name)


def _unfrozen_source(name: str, group: str | None, how: Measuring) -> _Source:
    """A folder that `cl33 train` has just written stands for its checkpoint."""
    from cl33.bundle.contents import find_weights

    folder = Path(name)
    tree = Tree.as_it_stands(folder, files_to_list(folder))
    try:
        file = File(tree, find_weights(tree, None, None)[0])
    except AuditError as error:
        cause = "holds no checkpoint or several; name the one to compare"
        raise AuditError(f"{name}: {cause}") from error
    rows = _rows_for(folder / file.name, how)
    return _Source({rows.sha256}, partial(_folder_run, name, file, rows, how, group))


def _bundle_source(name: str, group: str | None, how: Measuring) -> _Source:
    bundle = Bundle.open(name, None, how.settings)
    entries = bundle.ledger.slices
    frozen = [key for key, entry in entries.items() if (entry.file or "").endswith(".npy")]
    for key in frozen if how.rows else ():
        bundle.use_slice(key, _rows_for(Path(name), how))
    hashes = {bundle.slice(key).sha256 for key, entry in entries.items() if entry.file}

    def measure() -> Run:
        report = _measured(name, bundle, how)
        steps = _earlier(name, bundle.tree, bundle.slice(frozen[0]), how) if frozen else []
        return Run(name, report, group, steps)

    return _Source(hashes, measure)


def _folder_run(name: str, file: File, rows: Slice, how: Measuring, group: str | None) -> Run:
    report = _checkpoint_run(name, file, rows, how).report
    return Run(name, report, group, _earlier(name, file.tree, rows, how))


def _earlier(name: str, tree: Tree, rows: Slice, how: Measuring) -> list[Run]:
    """Measures the checkpoints that `cl33 train --save-every` kept."""
    files = [
        one for one in tree.hashes if one.startswith(f"{STEPS}/") and one.endswith(WEIGHT_SUFFIXES)
    ]
    runs = [
        _checkpoint_run(f"{name.rstrip('/')}/{one}", File(tree, one), rows, how) for one in files
    ]
    return sorted(runs, key=lambda run: run.training.step or 0)


def _checkpoint_run(
    name: str, file: File, rows: Slice, how: Measuring, group: str | None = None
) -> Run:
    entries = {
        f"{claim} {of}": {"claim": claim, "of": of, "checkpoint": "lm", "slice": "frozen"}
        for claim, of in CHECKPOINT_FIGURES
    }
    files = {"checkpoints": {"lm": {"file": file.name}}, "slices": {"frozen": {"file": rows.name}}}
    ledger = Ledger.model_validate({**files, "rows": entries})
    # Only this checkpoint may count among the files that were read.
    tree = Tree(file.tree.hashes, file.tree.locate, file.tree.folder)
    bundle = Bundle("checkpoint", tree, ledger, Path(name, LEDGER), how.settings)
    bundle.use_slice("frozen", rows)
    return Run(name, _measured(name, bundle, how), group)


def _measured(name: str, bundle: Bundle, how: Measuring) -> Report:
    try:
        return how.figures_of(bundle)
    except AuditError as error:
        raise AuditError(f"{name}: {error}") from error
