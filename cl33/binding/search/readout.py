"""The parts of a foreign readout that the fast path and the inner cuts need, found in a trace."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cl33.algebra import COEFFICIENTS, DIM
from cl33.binding.search.sites import Intercept, Site
from cl33.binding.search.streams import Roles, Search, is_rotor
from cl33.binding.search.trace import Node, Trace


@dataclass
class AffineHead:
    features: Site
    weight: Tensor  # (vocabulary, features)
    bias: Tensor


@dataclass
class Readout:
    """A part is None where it could not be found, or not be shown to be the only way through."""

    states: Node | None
    attended: Node | None
    rotors: Node | None
    head: AffineHead | None
    emitter_blocks: list[nn.Module]


def find_readout(search: Search, roles: Roles) -> Readout:
    trace = search.trace
    blocks = trace.width(roles.Bs.members[0]) // COEFFICIENTS // (3 if roles.Bs.part else 1)
    state_width = blocks * DIM

    # Replacing the scan's result leaves the tower's own view of Bs as it is. That is a whole cut
    # only if no step of the scan reaches the logits by another way.
    carried = search.carried(roles.Bs, list(roles))
    steps = {node for node in search.from_matrices & roles.Bs.moves if not node.axes}
    states = _gate(
        search, [node for node in carried if trace.width(node) == state_width], steps | set(carried)
    )
    met = roles.Bk.moves & roles.Bq.moves
    outputs = sorted(roles.Bk.spreads & met, key=lambda node: node.index)
    attended = _gate(search, outputs, roles.Bk.spreads | {node for node in met if not node.axes})
    if attended and not trace.ancestors([attended]).isdisjoint(_tower(search, outputs)):
        attended = None

    local = roles.Bs.moves - roles.Bs.spreads - roles.Bq.moves - roles.Bk.moves
    feeding = trace.ancestors([states]) & local if states else set()
    readout = Readout(
        states,
        attended,
        _applied_rotors(trace, [one for one in feeding if trace.width(one) == state_width * DIM]),
        _affine_head(search),
        _emitter_blocks(search, min(candidate.members[0].index for candidate in roles)),
    )
    for part in ("states", "attended", "rotors"):
        if (node := getattr(readout, part)) and not _at_any_length(search, node):
            setattr(readout, part, None)
    return readout


def _applied_rotors(trace: Trace, matrices: list[Node]) -> Node | None:
    """The last rotors among these, unless the code bends or damps them before it scans."""
    rotors = max(filter(is_rotor, matrices), key=lambda node: node.index, default=None)
    later = trace.descendants([rotors]) & set(matrices) - {rotors} if rotors else set()
    bent = any(node.value is not None and node.value.shape[-2:] == (DIM, DIM) for node in later)
    return None if bent else rotors


def _gate(search: Search, candidates: list[Node], inside: set[Node]) -> Node | None:
    """The first candidate through which all of `inside` that precedes it must pass."""
    for node in candidates:
        before = {earlier for earlier in inside if earlier.index < node.index}
        if not search.bypassed(before & search.trace.ancestors([node]), [node]):
            return node
    return None


def _tower(search: Search, outputs: list[Node]) -> list[Node]:
    """Whatever lies beyond a learned layer is no longer the attention's own output."""
    return [node for node in outputs if node.operand]


def _at_any_length(search: Search, node: Node) -> bool:
    """A site inside a loop over time has another number on a row of another length."""
    intercept = Intercept([(node.site, lambda _: None)])
    search.runner.intercepted(search.trace.ids[:2, :-4], intercept)
    return intercept.counts[node.site.place] == search.trace.counts[node.site.place]


def _affine_head(search: Search) -> AffineHead | None:
    vocab_size = search.runner.vocab_size
    last = [node for node in (*search.live, search.output) if node.operand]
    product = max(last, key=lambda node: node.index, default=None)
    if product is None or product.operand is None:
        return None
    matrices = [constant for constant in product.constants if constant.ndim == 2]
    features = product.parents[0].value
    if (
        len(matrices) != 1
        or features is None
        or features.shape[:-1].numel() != search.trace.ids.numel()
    ):
        return None
    # With the features at zero, an affine head gives its bias.
    zeroed = search.runner.hooked(search.trace.ids, [(product.operand, _zero)])
    assert zeroed is not None
    for weight in (matrices[0], matrices[0].T):
        if weight.shape == (vocab_size, features.shape[-1]):
            logits = torch.addmm(zeroed[0, 0], features.flatten(0, -2), weight.T)
            if torch.allclose(logits, search.logits.flatten(0, 1), atol=1e-4):
                return AffineHead(product.operand, weight.detach(), zeroed[0, 0].clone())
    return None


def _zero(tensor: Tensor) -> None:
    tensor.zero_()


def _emitter_blocks(search: Search, record_index: int) -> list[nn.Module]:
    """Modules that end before the record and keep their input's shape: these can be skipped."""
    runner = search.runner
    trace = Trace(search.trace.ids, str(runner.code.folder))
    skippable: dict[nn.Module, bool] = defaultdict(lambda: True)

    def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        alike = bool(inputs) and isinstance(inputs[0], Tensor) and isinstance(output, Tensor)
        alike = alike and (inputs[0].shape, inputs[0].dtype) == (output.shape, output.dtype)
        skippable[module] &= alike and len(trace.nodes) <= record_index

    with runner.code.active(), nn.modules.module.register_module_forward_hook(note):
        trace.run(lambda: runner.logits(trace.ids))
    return [module for module, can in skippable.items() if can]
