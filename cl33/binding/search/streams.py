"""Finds the record in a trace, and tells Bs, Bq and Bk apart by what each one moves.

No score and no expected figure enters: only shapes, the graph, and the effect of a nudge.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from cl33 import algebra
from cl33.algebra import COEFFICIENTS, DIM
from cl33.binding.search.runner import Runner
from cl33.binding.search.sites import Axes, Hook, Intercept, Site
from cl33.binding.search.trace import Node
from cl33.errors import AuditError

NUDGED_POSITION = 4
NUDGE = 0.3
# A tensor has moved if it changes by this share of its largest entry: well above fp32 noise.
MOVED = 1e-4
MAX_CANDIDATES = 8


class Part(NamedTuple):
    """Which third of a tensor that holds all three streams."""

    third: int
    within_blocks: bool  # (blocks, 3, 15) and not (3, blocks, 15)


class Stream(NamedTuple):
    site: Site
    axes: Axes
    part: Part | None = None

    def read(self, tensor: Tensor, rows: int, time: int) -> Tensor:
        """A copy, (rows, time, blocks, 15)."""
        return self._select(self.axes.view(tensor, rows, time).flatten(2)).clone()

    def write(self, tensor: Tensor, values: Tensor) -> None:
        target = self.axes.view(tensor, *values.shape[:2])
        whole = target.flatten(2).clone(memory_format=torch.contiguous_format)
        self._select(whole).copy_(values)
        target.copy_(whole.view_as(target))

    def _select(self, flat: Tensor) -> Tensor:
        if self.part is None:
            return flat.unflatten(2, (-1, COEFFICIENTS))
        if self.part.within_blocks:
            return flat.unflatten(2, (-1, 3, COEFFICIENTS))[:, :, :, self.part.third]
        return flat.unflatten(2, (3, -1, COEFFICIENTS))[:, :, self.part.third]

    def __str__(self) -> str:
        return f"{self.site}" + (f", part {self.part.third + 1} of 3" if self.part else "")


@dataclass(eq=False)
class Candidate:
    """A head's output, the tensors of its size that are made from it alone, and what it moves."""

    members: list[Node]
    part: Part | None = None
    moves: set[Node] = field(default_factory=set)
    spreads: set[Node] = field(default_factory=set)  # moved at positions that were not nudged

    def at(self, node: Node) -> Stream:
        assert node.axes
        return Stream(node.site, node.axes, self.part)

    def __str__(self) -> str:
        return str(self.at(self.members[0]))


class Roles(NamedTuple):
    Bs: Candidate
    Bq: Candidate
    Bk: Candidate


def is_rotor(node: Node) -> bool:
    matrix = node.value
    if matrix is None or matrix.shape[-2:] != (DIM, DIM) or not matrix.is_floating_point():
        return False
    undone = algebra.inverse(matrix) @ matrix - torch.eye(DIM).to(matrix)
    return bool(undone.abs().max() < 1e-2 * matrix.square().max().clamp(min=1))


def _is_generator(node: Node) -> bool:
    matrix = node.value
    if matrix is None or matrix.shape[-2:] != (DIM, DIM) or not matrix.is_floating_point():
        return False
    lawful = torch.allclose(algebra.inverse(matrix), -matrix, atol=1e-6)  # ηΩᵀη = −Ω
    return lawful and bool(matrix.any())


class Search:
    def __init__(self, runner: Runner, ids: Tensor) -> None:
        self.runner = runner
        self.trace, self.logits = runner.trace(ids)
        trace = self.trace
        if not (output := trace.node_of(self.logits)):
            raise AuditError("its logits do not come from the ids by torch operations")
        if not self.logits.isfinite().all():
            raise AuditError("its logits are not finite")
        self.output = output
        self.live = trace.ancestors([output])
        matrices = [node for node in self.live if _is_generator(node) or is_rotor(node)]
        if not matrices:
            raise AuditError("no 6 x 6 generator or rotor of so(3,3) leads to its logits")
        self.from_matrices = trace.descendants(matrices)
        self.to_matrices = trace.ancestors(matrices) - self.from_matrices
        emitter = trace.ancestors(node for node in self.to_matrices if node.operand)
        outside = emitter | self.from_matrices
        self.sized = [
            node
            for node in trace.nodes
            if node in self.live and node not in outside
            if trace.width(node) and trace.width(node) % COEFFICIENTS == 0
        ]
        self.considered: list[Candidate] = []

    def roles(self) -> Roles:
        """Three tensors if the readout takes them separately, else one that holds all three."""
        found = []
        for candidates in self._candidate_sets():
            for candidate in candidates:
                self._nudge(candidate)
            self.considered += candidates
            if roles := self._assign(candidates):
                if self._encloses(roles):
                    return roles
                found.append(roles)
        if found:
            return found[0]
        listed = "; ".join(dict.fromkeys(map(str, self.considered))) or "none"
        raise AuditError(
            "ambiguous: no single choice of streams moves the scan, the queries and the keys."
            f" Candidates: {listed}"
        )

    def bypassed(self, sources: list[Node] | set[Node], gates: list[Node]) -> bool:
        """Whether anything leads from these nodes to the logits except through the gates."""
        return self.output in self.trace.descendants(sources, gates)

    def _candidate_sets(self) -> Iterator[list[Candidate]]:
        trace = self.trace
        for width in sorted({trace.width(node) for node in self.sized if node in self.to_matrices}):
            nodes = [node for node in self.sized if trace.width(node) == width]
            derived = trace.descendants(nodes)
            roots = [node for node in nodes if derived.isdisjoint(node.parents)]
            if len(roots) > MAX_CANDIDATES:
                continue
            reach = [trace.descendants([root]) for root in roots]
            families = [
                [node for node in nodes if node in own and sum(node in one for one in reach) == 1]
                for own in reach
            ]
            if len(families) >= 3:
                yield [Candidate(members) for members in families]
            for members in families:
                if width % (3 * COEFFICIENTS) == 0 and members[0] in self.to_matrices:
                    for within_blocks in (False, True):
                        yield [Candidate(members, Part(third, within_blocks)) for third in range(3)]

    def _nudge(self, candidate: Candidate) -> None:
        trace, root = self.trace, candidate.members[0]
        stream = candidate.at(root)

        def nudge(tensor: Tensor) -> None:
            values = stream.read(tensor, trace.rows, trace.time)
            noise = torch.randn(values[:, 0].shape, generator=torch.Generator().manual_seed(0))
            values[:, NUDGED_POSITION] += NUDGE * noise.to(values)
            stream.write(tensor, values)

        def compare(node: Node, before: Tensor) -> Hook:
            def hook(tensor: Tensor) -> None:
                if tensor.shape != before.shape:
                    return
                scale = before.nan_to_num(0, 0, 0).abs().max()
                changed = (tensor - before).nan_to_num(0, 0, 0).abs() > MOVED * scale
                if changed.any():
                    candidate.moves.add(node)
                    positions = (
                        trace.view(node, changed).any(2).any(0) if node.axes else changed[:0]
                    )
                    if positions.sum() > positions[NUDGED_POSITION : NUDGED_POSITION + 1].sum():
                        candidate.spreads.add(node)

            return hook

        watched = [
            (node.site, compare(node, node.value))
            for node in trace.nodes[root.index :]
            if node.value is not None and node.value.is_floating_point() and node.value.numel()
            if node in self.live or node is self.output
        ]
        self.runner.intercepted(trace.ids, Intercept([(root.site, nudge), *watched]))

    def carried(self, scan: Candidate, others: list[Candidate]) -> list[Node]:
        """The nodes in which this candidate alone reaches other positions, by way of matrices."""
        alone = scan.spreads.difference(*(other.moves for other in others if other is not scan))
        return sorted(alone & self.from_matrices, key=lambda node: node.index)

    def _assign(self, candidates: list[Candidate]) -> Roles | None:
        scans = [one for one in candidates if self.carried(one, candidates)]
        if len(scans) != 1:
            return None
        # Where a query and a key first meet, the key moves other positions and the query its own.
        meetings = []
        for query, key in permutations([one for one in candidates if one is not scans[0]], 2):
            met = min(key.spreads & query.moves, key=lambda node: node.index, default=None)
            if met and met not in query.spreads:
                meetings.append((met.index, Roles(scans[0], query, key)))
        first = [roles for index, roles in meetings if index == min(i for i, _ in meetings)]
        return first[0] if len(first) == 1 else None

    def _encloses(self, roles: Roles) -> bool:
        roots = [candidate.members[0] for candidate in roles]
        return not self.bypassed(self.trace.ancestors(roots).intersection(self.sized), roots)
