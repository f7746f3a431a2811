"""Finds the record in a trace, and identifies Bs, Bq and Bk by perturbing each candidate.

It uses only shapes, the graph and the perturbations' effects, and never an expected figure.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

from cl33.errors import AuditError
from cl33.foreign.search.runner import Runner
from cl33.foreign.search.sites import Axes, Hook, Intercept, Place, Site
from cl33.foreign.search.trace import Node
from cl33.oplm import algebra
from cl33.oplm.algebra import COEFFICIENTS, DIM

NUDGED_POSITION = 4
NUDGE = 0.3
# A tensor has moved if it changes by this share of its largest entry: well above fp32 noise.
MOVED = 1e-4
MAX_CANDIDATES = 8


class Part(NamedTuple):
    """One third of a tensor that holds all three streams."""

    third: int
    within_blocks: bool  # (blocks, 3, 15) and not (3, blocks, 15)

    def of(self, flat: Tensor) -> Tensor:
        """Takes (..., 3 × blocks × 15), and returns a view, (..., blocks, 15)."""
        if self.within_blocks:
            return flat.unflatten(-1, (-1, 3, COEFFICIENTS)).select(-2, self.third)
        return flat.unflatten(-1, (3, -1, COEFFICIENTS)).select(-3, self.third)


LAYOUTS = [[Part(third, within_blocks) for third in range(3)] for within_blocks in (False, True)]


class Stream(NamedTuple):
    site: Site
    axes: Axes
    part: Part | None = None

    def read(self, tensor: Tensor, rows: int, time: int) -> Tensor:
        """Returns a copy in fp32, (rows, time, blocks, 15)."""
        return self._select(self.axes.view(tensor, rows, time).flatten(2)).float().clone()

    def write(self, tensor: Tensor, values: Tensor) -> None:
        target = self.axes.view(tensor, *values.shape[:2])
        if self.part:
            whole = target.flatten(2).clone(memory_format=torch.contiguous_format)
            self.part.of(whole).copy_(values)
            values = whole
        target.copy_(values.reshape(target.shape))

    def _select(self, flat: Tensor) -> Tensor:
        return self.part.of(flat) if self.part else flat.unflatten(2, (-1, COEFFICIENTS))

    def __str__(self) -> str:
        return f"{self.site}" + (f", part {self.part.third + 1} of 3" if self.part else "")


@dataclass(eq=False)
class Candidate:
    """A tensor, or a third of one, that may be a stream, and what perturbing it changes."""

    root: Node
    part: Part | None = None
    moves: dict[Node, Tensor] = field(default_factory=dict)  # Which columns changed.
    spreads: set[Node] = field(default_factory=set)  # Nodes that changed at other positions.
    # Its scaled, squashed, stacked or split versions, before they become matrices.
    forms: dict[Node, Stream] = field(default_factory=dict)

    @property
    def stream(self) -> Stream:
        assert self.root.axes
        return Stream(self.root.site, self.root.axes, self.part)


class Roles(NamedTuple):
    Bs: Candidate
    Bq: Candidate
    Bk: Candidate


def is_rotor(node: Node) -> bool:
    matrix = node.value
    if matrix is None or matrix.shape[-2:] != (DIM, DIM) or not matrix.is_floating_point():
        return False
    undone = algebra.inverse(matrix) @ matrix - torch.eye(DIM).to(matrix)
    return bool(matrix.numel() and undone.abs().max() < 1e-2 * matrix.square().max().clamp(min=1))


def _is_generator(node: Node) -> bool:
    matrix = node.value
    if matrix is None or matrix.shape[-2:] != (DIM, DIM) or not matrix.is_floating_point():
        return False
    lawful = torch.allclose(algebra.inverse(matrix), -matrix, atol=1e-6)  # ηΩᵀη = −Ω
    return lawful and bool(matrix.any())


class Search:
    """`long_counts` says how often each operation runs on a full-length row, if known."""

    def __init__(self, runner: Runner, ids: Tensor, long_counts: Counter[Place] | None) -> None:
        self.runner = runner
        self.trace, self.logits = runner.trace(ids)
        trace = self.trace
        if not (output := trace.node_of(self.logits)):
            raise AuditError("its logits do not come from the ids by torch operations")
        if not self.logits.logsumexp(-1).isfinite().all():  # −∞ alone is a padding token
            raise AuditError("its logits are not finite")
        self.output = output
        self.live = trace.ancestors([output]) | {output}
        self._unmark_partial_nodes(long_counts or trace.counts)
        self.matrices = matrices = [
            node for node in self.live if _is_generator(node) or is_rotor(node)
        ]
        if not matrices:
            raise AuditError("no 6 x 6 generator or rotor of so(3,3) leads to its logits")
        self.from_matrices = trace.descendants(matrices)
        self.to_matrices = trace.ancestors(matrices) - self.from_matrices
        self.sized = [
            node
            for node in trace.nodes
            if node in self.live and node not in self.from_matrices
            if trace.width(node) and trace.width(node) % COEFFICIENTS == 0
        ]
        self.considered: dict[str, None] = {}

    def choices(self, unchecked: bool) -> Iterator[Roles]:
        """Yields assignments of Bs, Bq and Bk. With `unchecked`, the scan must be unambiguous."""
        leaky = []
        for candidates in self._candidate_sets():
            for candidate in candidates:
                self._nudge(candidate)
                self.considered[str(candidate.stream)] = None
            scans = [one for one in candidates if self.carried(one, candidates)]
            for scan in [] if unchecked and len(scans) != 1 else scans or candidates:
                if roles := self._assign(scan, candidates):
                    self._find_forms(roles)
                    roots = [candidate.root for candidate in roles]
                    if self.bypassed(self.trace.ancestors(roots).intersection(self.sized), roots):
                        leaky.append(roles)  # A tensor of the record's size bypasses them.
                    else:
                        yield roles
        yield from leaky

    def bypassed(self, sources: list[Node] | set[Node], gates: list[Node]) -> bool:
        """Whether a path from `sources` reaches the logits without passing through `gates`."""
        return self.output in self.trace.descendants(sources, gates)

    def carried(self, scan: Candidate, others: list[Candidate]) -> list[Node]:
        """Returns the nodes after the rotors in which only `scan` affects other positions."""
        alone = scan.spreads.difference(*(other.moves for other in others if other is not scan))
        return sorted(alone & self.from_matrices, key=lambda node: node.index)

    def _unmark_partial_nodes(self, long_counts: Counter[Place]) -> None:
        """Clears `axes` on nodes whose shape only looks like (rows, time, ...)."""
        trace, changed = self.trace, self.trace.ids.clone()
        changed[1, -1] = (changed[1, -1] + 1) % self.runner.vocab_size
        for node in trace.nodes:
            # The first chunk of a loop over chunks is all that a short row has.
            is_chunk = long_counts[node.site.place] != trace.counts[node.site.place]
            if is_chunk and node is not self.output:
                node.axes = None
        # An axis that merges rows and time may merge them in another order, or with blocks between.
        merged = [node for node in self.live if node.axes and node.axes.row == node.axes.time]
        for node, moved in self._changes(changed, merged, []).items() if merged else ():
            positions = trace.view(node, moved).any(2)
            if positions.sum() > positions[1, -1]:
                node.axes = None

    def _candidate_sets(self) -> Iterator[list[Candidate]]:
        """Yields groups of tensors of equal width that could be the three streams.

        It looks first after the last learned layer before the rotors. Then it looks everywhere,
        because a memory may pass the record through layers of its own.
        """
        trace, tried = self.trace, []
        emitter = trace.ancestors(node for node in self.to_matrices if node.is_layer)
        for pool in ([node for node in self.sized if node not in emitter], self.sized):
            for width in dict.fromkeys(trace.width(one) for one in pool if one in self.to_matrices):
                nodes = [node for node in pool if trace.width(node) == width]
                derived = trace.descendants(nodes)
                roots = [node for node in nodes if derived.isdisjoint(node.parents)]
                if len(roots) > MAX_CANDIDATES or roots in tried:
                    continue
                tried.append(roots)
                if len(roots) >= 3:
                    yield [Candidate(root) for root in roots]
                for root in roots if width % (3 * COEFFICIENTS) == 0 else ():
                    for layout in LAYOUTS if root in self.to_matrices else ():
                        yield [Candidate(root, part) for part in layout]

    def _changes(
        self, ids: Tensor, nodes: list[Node], hooks: list[tuple[Site, Hook]]
    ) -> dict[Node, Tensor]:
        """Runs a pass, and returns a mask of the changed entries for each node that has any."""
        masks = {}

        def compare(node: Node, before: Tensor) -> Hook:
            def hook(tensor: Tensor) -> None:
                if tensor.shape == before.shape:
                    scale = before.nan_to_num(0, 0, 0).abs().max()
                    if (mask := (tensor - before).nan_to_num(0, 0, 0).abs() > MOVED * scale).any():
                        masks[node] = mask

            return hook

        watched = [
            (node.site, compare(node, node.value))
            for node in nodes
            if node.value is not None and node.value.is_floating_point() and node.value.numel()
        ]
        self.runner.watched(ids, Intercept([*hooks, *watched]))
        return masks

    def _nudge(self, candidate: Candidate) -> None:
        trace, stream = self.trace, candidate.stream

        def nudge(tensor: Tensor) -> None:
            values = stream.read(tensor, trace.rows, trace.time)
            noise = torch.randn(values[:, 0].shape, generator=torch.Generator().manual_seed(0))
            values[:, NUDGED_POSITION] += NUDGE * noise.to(values)
            stream.write(tensor, values)

        later = [node for node in trace.nodes[candidate.root.index :] if node in self.live]
        for node, mask in self._changes(trace.ids, later, [(stream.site, nudge)]).items():
            candidate.moves[node] = mask.any()
            if node.axes:
                changed = trace.view(node, mask).any(0)
                candidate.moves[node], positions = changed.any(0), changed.any(1)
                if positions.sum() > positions[NUDGED_POSITION]:
                    candidate.spreads.add(node)

    def _assign(self, scan: Candidate, candidates: list[Candidate]) -> Roles | None:
        # Where a query and a key first meet, the key moves other positions and the query its own.
        meetings: dict[int, list[Roles]] = {}
        for query, key in permutations([one for one in candidates if one is not scan], 2):
            if met := key.spreads.intersection(query.moves) - query.spreads:
                first = min(node.index for node in met)
                meetings.setdefault(first, []).append(Roles(scan, query, key))
        found = meetings[min(meetings)] if meetings else []
        return found[0] if len(found) == 1 else None

    def _find_forms(self, roles: Roles) -> None:
        for own in roles:
            width = self.trace.width(own.root) // (3 if own.part else 1)
            own.forms = {own.root: own.stream}
            for node in (one for one in self.sized if one in own.moves and one is not own.root):
                assert node.axes
                others = [one.moves[node] for one in roles if one is not own and node in one.moves]
                columns = own.moves[node]
                if len(columns) == width and not others:
                    own.forms[node] = Stream(node.site, node.axes)
                elif len(columns) == 3 * width and len(others) == 2:
                    for part in (*LAYOUTS[0], *LAYOUTS[1]):
                        mixed = any(part.of(other).any() for other in others)
                        if part.of(columns).sum() == columns.sum() and not mixed:
                            own.forms.setdefault(node, Stream(node.site, node.axes, part))
