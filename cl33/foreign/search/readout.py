"""Finds a foreign model's scan and attention in a trace, for the inner cuts."""

import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from cl33.foreign.search.sites import Axes, Site
from cl33.foreign.search.streams import Roles, Search, is_rotor
from cl33.foreign.search.trace import Node, Trace
from cl33.oplm.algebra import COEFFICIENTS, DIM

FUSED_ATTENTION = "scaled_dot_product_attention"
# A memory also reads with a query and writes with a key. Only its name tells it from the attention.
_MEMORY = re.compile("mem|tape", re.IGNORECASE)


@dataclass
class Readout:
    """A part is empty or None unless the trace shows that it is the whole of that part."""

    states: list[Site]  # Every output of the scan.
    attended: list[Site]  # Every output of the attention.
    rotors: tuple[Site, Axes] | None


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
    results = _scan_results(search, roles, states[0], steps) if states else []
    memories = [node for node in search.live if _in_memory(search, node)]
    # No second scan may be left to carry Bs to other positions.
    is_whole = not search.bypassed(_first(trace, set(carried)), [*results, *memories])
    return Readout(
        [node.site for node in results if is_whole],
        [node.site for node in _attention_results(search, roles, blocks * DIM, memories)],
        (rotors.site, rotors.axes) if rotors and rotors.axes else None,
    )


def _in_memory(search: Search, node: Node) -> bool:
    names = (f"{Path(file).name} {function}" for file, _, function in node.site.place[1])
    return any(_MEMORY.search(name.replace(search.runner.name, "")) for name in names)


def _first(trace: Trace, nodes: set[Node]) -> set[Node]:
    """Returns those of the nodes that depend on no other."""
    later = trace.descendants(nodes)
    return {node for node in nodes if later.isdisjoint(node.parents)}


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


def _attention_results(search: Search, roles: Roles, width: int, memory: list[Node]) -> list[Node]:
    """Returns the attention's outputs, or none if a second branch could be the attention too."""
    trace = search.trace
    # A tensor in which the streams are only stacked comes before one that Bq moves alone.
    stacked = trace.ancestors(roles.Bq.moves.keys() - roles.Bk.moves)
    met = (roles.Bk.moves.keys() & roles.Bq.moves) - stacked - set(memory)
    # A softmax within one position is a gate.
    kernels = {
        node
        for node in roles.Bq.moves.keys() - set(memory)
        if node.site.place[0] == FUSED_ATTENTION
        or (node.site.place[0] == "softmax" and not node.axes)
    }
    mixing = kernels | _first(trace, roles.Bk.spreads - stacked)
    ordered = sorted(met, key=lambda node: node.index)
    if first := next((node for node in ordered if node in kernels), None):
        sources = {node for node in kernels if node.site.place == first.site.place}
        results = _exits(search, sources, set())
    else:  # With no softmax, it starts at the first output in which Bk affects other positions.
        beyond = trace.descendants([*memory, *(node for node in met if node.is_layer)])
        spread = roles.Bk.spreads - beyond
        outputs = [node for node in ordered if node in spread and trace.width(node) == width]
        sources = set(outputs[:1])
        results = [node for node in outputs if not search.bypassed(mixing, [node, *memory])][:1]
    # With its source at zero a result must be zero too, or it holds more than the attention.
    left: list[bool] = []
    checks = [(node.site, lambda tensor: left.append(bool(tensor.any()))) for node in results]
    search.runner.hooked(trace.ids, [*((node.site, _zero) for node in sources), *checks])
    return [] if any(left) or search.bypassed(mixing, [*results, *memory]) else results


def _applied_rotors(trace: Trace, matrices: list[Node]) -> Node | None:
    """Returns the last rotors among `matrices`, unless the code alters them before the scan."""
    rotors = max(filter(is_rotor, matrices), key=lambda node: node.index, default=None)
    later = trace.descendants([rotors]) & set(matrices) - {rotors} if rotors else set()
    bent = any(node.value is not None and node.value.shape[-2:] == (DIM, DIM) for node in later)
    return None if bent else rotors


def _zero(tensor: Tensor) -> None:
    tensor.zero_()
