"""Finds a foreign model's scan, attention and LM head in a trace, for the inner cuts."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cl33.algebra import COEFFICIENTS, DIM
from cl33.foreign.search.sites import Axes, Site
from cl33.foreign.search.streams import Roles, Search, is_rotor
from cl33.foreign.search.trace import Node, Trace

ATTENTION_KERNELS = ("softmax", "scaled_dot_product_attention")
# A memory also reads with a query and writes with a key. Only its name tells it from the attention.
_MEMORY = re.compile("mem|tape", re.IGNORECASE)


@dataclass
class AffineHead:
    features: Site
    weight: Tensor  # (vocabulary, features)
    bias: Tensor


@dataclass
class Readout:
    """A part is empty or None unless the trace shows that no path to the logits bypasses it."""

    states: list[Site]  # Every output of the scan.
    attended: list[Site]  # Every output of the attention.
    rotors: tuple[Site, Axes] | None
    head: AffineHead | None
    emitter_blocks: list[nn.Module]


def find_readout(search: Search, roles: Roles) -> Readout:
    trace = search.trace
    blocks = trace.width(roles.Bs.root) // COEFFICIENTS // (3 if roles.Bs.part else 1)
    carried = search.carried(roles.Bs, list(roles))
    own = roles.Bs.moves.keys() - roles.Bq.moves - roles.Bk.moves.keys()
    local = {node for node in own - roles.Bs.spreads if node.axes}
    carried = [node for node in carried if not _in_memory(search, node)]
    states = [*(node for node in carried if trace.width(node) == blocks * DIM), *carried][:1]
    scan = trace.ancestors(states)
    rotors = _applied_rotors(
        trace, [one for one in scan & local if trace.width(one) == blocks * DIM**2]
    )
    steps = (scan & own & search.from_matrices) - local - trace.ancestors(scan & local)
    return Readout(
        [node.site for node in _scan_results(search, roles, states[0], steps)] if states else [],
        [node.site for node in _attention_results(search, roles, blocks * DIM)],
        (rotors.site, rotors.axes) if rotors and rotors.axes else None,
        _affine_head(search),
        _emitter_blocks(search, min(candidate.root.index for candidate in roles)),
    )


def _in_memory(search: Search, node: Node) -> bool:
    names = (f"{Path(file).name} {function}" for file, _, function in node.site.place[1])
    return any(_MEMORY.search(name.replace(search.runner.name, "")) for name in names)


def _exits(search: Search, sources: set[Node], closed: set[Node]) -> list[Node]:
    """Returns the first full-sequence node on each path from `sources` that avoids `closed`."""
    exits: list[Node] = []
    reached: set[Node] = set()
    for node in search.trace.nodes:
        is_next = node in sources or not reached.isdisjoint(node.parents)
        if is_next and node in search.live and node not in closed:
            exits.append(node) if node.axes else reached.add(node)
    return exits


def _scan_results(search: Search, roles: Roles, states: Node, steps: set[Node]) -> list[Node]:
    """Returns the scan's outputs: the states, and any others such as cumulative rotors.

    The list is empty if replacing them would change more than the scan. That is so if one of them
    also carries Bs directly, or if Bs drives the states other than through the rotors.
    """
    results = [states]
    for node in sorted((one for one in steps if one.axes), key=lambda one: -one.index):
        results += [node] * search.bypassed([node], results)
    whole = {node for node in steps if node.axes}
    results += _exits(search, steps - whole, whole | {states})
    direct = search.trace.descendants([roles.Bs.root], filter(is_rotor, search.live))
    is_driven = states in search.trace.descendants([roles.Bs.root], search.matrices)
    is_cut = (
        not is_driven and direct.isdisjoint(results[1:]) and not search.bypassed(steps, results)
    )
    return results if is_cut and search.output not in results else []


def _attention_results(search: Search, roles: Roles, width: int) -> list[Node]:
    trace = search.trace
    # A tensor in which the streams are only stacked comes before one that Bq moves alone.
    stacked = trace.ancestors(roles.Bq.moves.keys() - roles.Bk.moves)
    met = sorted((roles.Bk.moves.keys() & roles.Bq.moves) - stacked, key=lambda node: node.index)
    memories = {node for node in met if _in_memory(search, node)}
    kernels = [one for one in met if one.site.place[0] in ATTENTION_KERNELS and one not in memories]
    # With no softmax, take the first tensor in which Bk alone affects other positions.
    beyond = trace.descendants([*memories, *kernels, *(node for node in met if node.operand)])
    inside = (roles.Bk.spreads - stacked) | {node for node in met if not node.axes}
    for node in (one for one in met if one in roles.Bk.spreads and one not in beyond):
        if kernels and node.index > kernels[0].index:
            break
        before = inside & trace.ancestors([node])
        if trace.width(node) == width and not search.bypassed(before, [node]):
            return [node]
    sources = {node for node in kernels if node.site.place == kernels[0].site.place}
    results = _exits(search, sources, set())
    # With the weights at zero the results must be zero too, or they hold more than the attention.
    left: list[bool] = []
    checks = [(node.site, lambda tensor: left.append(bool(tensor.any()))) for node in results]
    search.runner.hooked(trace.ids, [*((node.site, _zero) for node in sources), *checks])
    return [] if any(left) or search.bypassed(sources, results) else results


def _applied_rotors(trace: Trace, matrices: list[Node]) -> Node | None:
    """Returns the last rotors among `matrices`, unless the code alters them before the scan."""
    rotors = max(filter(is_rotor, matrices), key=lambda node: node.index, default=None)
    later = trace.descendants([rotors]) & set(matrices) - {rotors} if rotors else set()
    bent = any(node.value is not None and node.value.shape[-2:] == (DIM, DIM) for node in later)
    return None if bent else rotors


def _affine_head(search: Search) -> AffineHead | None:
    vocab_size = search.runner.vocab_size
    product = max(
        (one for one in search.live if one.operand), key=lambda one: one.index, default=None
    )
    if product is None or product.operand is None or not product.axes:
        return None
    matrices = [constant for constant in product.constants if constant.ndim == 2]
    features = product.parents[0].value
    if len(matrices) != 1 or features is None or features.dtype != torch.float32:
        return None
    # With the features at zero, an affine head gives its bias.
    zeroed = search.runner.hooked(search.trace.ids, [(product.operand, _zero)])
    assert zeroed is not None
    for weight in (matrices[0], matrices[0].T):
        if (search.trace.ids.numel(), vocab_size, *features.shape[-1:]) == (
            features.shape[:-1].numel(),
            *weight.shape,
        ):
            logits = torch.addmm(zeroed[0, 0], features.flatten(0, -2), weight.T)
            if torch.allclose(logits, search.logits.flatten(0, 1).float(), atol=1e-4):
                return AffineHead(product.operand, weight.detach(), zeroed[0, 0].clone())
    return None


def _zero(tensor: Tensor) -> None:
    tensor.zero_()


def _emitter_blocks(search: Search, record_index: int) -> list[nn.Module]:
    """Returns the modules that run before the record exists and preserve their input's shape.

    A pass with an injected record can skip these. Sites are identified by call counts, so a module
    is left out if skipping it could change the count of a later site.
    """
    runner = search.runner
    trace = Trace(search.trace.ids, str(runner.code.folder))
    later = {node.site.place for node in search.trace.nodes[record_index:]}
    skippable: dict[nn.Module, bool] = defaultdict(lambda: True)

    def note(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        alike = bool(inputs) and isinstance(inputs[0], Tensor) and isinstance(output, Tensor)
        alike = alike and (inputs[0].shape, inputs[0].dtype) == (output.shape, output.dtype)
        is_early = len(trace.nodes) <= record_index and later.isdisjoint(trace.counts)
        skippable[module] &= alike and is_early and not isinstance(module, torch.jit.ScriptModule)

    with nn.modules.module.register_module_forward_hook(note):
        runner.watched(trace.ids, trace)
    return [module for module, can in skippable.items() if can]
