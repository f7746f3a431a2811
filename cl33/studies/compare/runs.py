"""Sorts the things to compare into runs, and runs into the groups that share a design."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from cl33.bundle.damage import WEIGHT_SUFFIXES
from cl33.errors import AuditError
from cl33.report.schema import Report, Training


@dataclass(frozen=True)
class Run:
    """One trained model. `earlier` holds its checkpoints on the way, by rising step."""

    name: str
    report: Report
    group: str | None = None  # The group's name, if the user gave one.
    earlier: list["Run"] = field(default_factory=list)

    @property
    def training(self) -> Training:
        found = list(self.report.training.values())
        return found[0] if len(found) == 1 else Training()

    @property
    def weights(self) -> frozenset[str]:
        files = self.report.bundle.files.items()
        return frozenset(
            digest
            for name, digest in files
            if name.endswith(WEIGHT_SUFFIXES) and "probe" not in name
        )


def form_groups(given: list[Run]) -> dict[str, list[Run]]:
    """Returns at least two groups, in the order in which they were given."""
    runs = _join_steps(given)
    if len(runs) == 1 and runs[0].earlier:
        first, last = runs[0].earlier[0], runs[0]
        return {first.name: [first], last.name: [last]}
    if len(runs) < 2:
        raise AuditError("compare: name at least two bundles, checkpoints or reports")

    members: dict[object, list[Run]] = defaultdict(list)
    for place, run in enumerate(runs):
        recipe, step = run.training.recipe_sha256, run.training.step
        members[run.group or (recipe and (recipe, step)) or place].append(run)
    if len(members) == 1:  # These are all seeds of one design, so they are held against each other.
        return _with_distinct_names([(run.name, [run]) for run in runs])
    for group in members.values():
        _require_distinct_weights(group)
    return _with_distinct_names([(_name_of(group), group) for group in members.values()])


def _join_steps(given: list[Run]) -> list[Run]:
    """Checkpoints of one training become one run, which stands for the last of them."""
    trainings: dict[object, list[Run]] = defaultdict(list)
    for run in given:
        training = run.training
        # Without our own marks, files of one training have names that differ only in their step.
        key = training.recipe_sha256 or re.sub(rf"(?<!\d)0*{training.step}(?!\d)", "", run.name)
        trainings[run.group, key, training.seed].append(run)
    runs = []
    for some in trainings.values():
        steps = {run.training.step for run in some}
        if None in steps or len(steps) < len(some) or any(run.earlier for run in some):
            runs += some
        else:
            *earlier, last = sorted(some, key=lambda run: run.training.step or 0)
            runs.append(replace(last, earlier=earlier))
    return runs


def _require_distinct_weights(group: list[Run]) -> None:
    """The same model twice would look like two seeds that agree perfectly."""
    seen: dict[frozenset[str], Run] = {}
    for run in group:
        if run.weights and (twin := seen.setdefault(run.weights, run)) is not run:
            raise AuditError(f"{run.name}: has the weights of {twin.name}, so it is no other seed")


def _name_of(group: list[Run]) -> str:
    first = group[0]
    return first.group or (first.training.design if len(group) > 1 else None) or first.name


def _with_distinct_names(groups: list[tuple[str, list[Run]]]) -> dict[str, list[Run]]:
    names = [name for name, _ in groups]
    return {
        name if names.count(name) == 1 else f"{name} ({place})": runs
        for place, (name, runs) in enumerate(groups, 1)
    }
