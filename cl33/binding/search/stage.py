"""Which form of each stream is the record: a head's output may be scaled or bounded before use."""

from dataclasses import dataclass
from typing import NamedTuple

from cl33.binding.search.streams import Candidate, Roles, Search, Stream
from cl33.binding.search.trace import Node


class Stage(NamedTuple):
    Bs: Stream
    Bq: Stream
    Bk: Stream

    def __str__(self) -> str:
        return "; ".join(f"{name} = {stream}" for name, stream in self._asdict().items())


@dataclass
class Stages:
    """`handed_over` are those that the code's own functions return or take, the preferred first."""

    default: Stage
    handed_over: dict[Stage, str]
    forms: list[list[Stream]]  # of each stream, the latest first

    @property
    def is_certain(self) -> bool:
        return len(self.handed_over) == 1 or all(len(forms) == 1 for forms in self.forms)


def _forms(candidate: Candidate) -> list[Node]:
    """Views share their values, so the first node in each memory stands for them all."""
    return list({node.memory: node for node in reversed(candidate.members)}.values())


def find_stages(search: Search, roles: Roles) -> Stages:
    forms = [_forms(candidate) for candidate in roles]
    forms[0] = [node for node in forms[0] if node in search.to_matrices] or forms[0]

    def carries_all(candidate: Candidate, node: Node) -> bool:
        return not search.bypassed(candidate.members[:1], [node])

    def stage(nodes: list[Node]) -> Stage:
        return Stage(*map(Candidate.at, roles, nodes))

    ranked = []
    for boundary in search.trace.boundaries:
        held = [[node for node in some if node.memory in boundary.memories] for some in forms]
        if not all(held):
            continue
        nodes = [some[0] for some in held]
        complete = all(map(carries_all, roles, nodes))
        # What a function returns as the streams is the record even if something leaks around it.
        if complete or boundary.returned:
            verb = "returns" if boundary.returned else "takes"
            rank = (complete, sum(node.index for node in nodes))
            ranked.append((rank, stage(nodes), f"{boundary.function} {verb} them together"))
    handed_over: dict[Stage, str] = {}
    for _, found, evidence in sorted(ranked, key=lambda item: item[0], reverse=True):
        handed_over.setdefault(found, evidence)

    last_complete = [
        next((node for node in some if carries_all(candidate, node)), candidate.members[0])
        for candidate, some in zip(roles, forms, strict=True)
    ]
    return Stages(
        next(iter(handed_over), stage(last_complete)),
        handed_over,
        [list(map(candidate.at, some)) for candidate, some in zip(roles, forms, strict=True)],
    )
