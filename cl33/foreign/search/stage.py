"""Chooses the tensors that count as the record, since a stream may be scaled or squashed.

Each version of a stream is called a form, and a stage is one form of each of the three.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cl33.foreign.search.streams import Candidate, Roles, Search, Stream
from cl33.foreign.search.trace import Node, Trace


class Stage(NamedTuple):
    Bs: Stream
    Bq: Stream
    Bk: Stream

    def __str__(self) -> str:
        return "; ".join(f"{name} = {stream}" for name, stream in self._asdict().items())


@dataclass
class Stages:
    """`handed_over` has the stages that one function takes or returns together, best first."""

    default: Stage
    handed_over: dict[Stage, str]
    forms: list[list[Stream]]  # of each stream, the latest first

    @property
    def is_certain(self) -> bool:
        return len(self.handed_over) == 1 or all(len(forms) == 1 for forms in self.forms)

    def in_order(self) -> list[Stage]:
        """Returns the stages to test against the script's ops-off, which identifies only Bs."""
        others = [self.default._replace(Bs=form) for form in self.forms[0]]
        return list(dict.fromkeys([self.default, *self.handed_over, *others]))


def _forms(candidate: Candidate) -> list[Node]:
    """Returns one node for each storage, latest first. Views of a storage hold the same values."""
    first = {node.memory: node for node in reversed(candidate.forms)}
    return sorted(first.values(), key=lambda node: -node.index)


def find_stages(search: Search, roles: Roles) -> Stages:
    forms = [_forms(candidate) for candidate in roles]
    forms[0] = [node for node in forms[0] if node in search.to_matrices] or forms[0]

    def carries_all(candidate: Candidate, node: Node) -> bool:
        others = [form for other in roles for form in other.forms if form not in candidate.moves]
        return not search.bypassed([candidate.root], [node, *others])

    def stage(nodes: list[Node]) -> Stage:
        return Stage(*(one.forms[node] for one, node in zip(roles, nodes, strict=True)))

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
        next((node for node in some if carries_all(candidate, node)), candidate.root)
        for candidate, some in zip(roles, forms, strict=True)
    ]
    return Stages(
        next(iter(handed_over), stage(last_complete)),
        handed_over,
        [[one.forms[node] for node in some] for one, some in zip(roles, forms, strict=True)],
    )


def is_made_before_use(trace: Trace, stage: Stage) -> bool:
    """Whether all three streams exist before any is used, so that one pass can edit them."""
    nodes = [node for node in trace.nodes if node.site in {stream.site for stream in stage}]
    views = {node.memory for node in nodes}
    return all(
        one.memory in views for one in trace.descendants(nodes) if one.index < nodes[-1].index
    )
