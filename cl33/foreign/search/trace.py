"""Traces one small forward pass into a graph of every tensor that depends on the ids."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from cl33.foreign.search.sites import Axes, Calls, Site, call_cleanly
from cl33.foreign.witness.tensors import PRODUCTS, name_of, tensors_in
from cl33.oplm.algebra import COEFFICIENTS, DIM

# These take a shape, type or device from their later arguments, and no values.
_FIRST_ARGUMENT_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}

Memory = tuple[int, int]  # a storage, and the number of writes to it so far


@dataclass(eq=False)
class Node:
    index: int
    site: Site
    parents: list["Node"]
    value: Tensor | None  # a copy; None for a write into part of a tensor
    memory: Memory
    axes: Axes | None = None  # Set on a full-sequence node, which holds each position once.
    is_layer: bool = False  # Whether it is a product with learned weights.


@dataclass
class Boundary:
    """The tensors that one of the code's own functions took, or returned."""

    function: str
    returned: bool
    memories: set[Memory]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    return _storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


class Trace(Calls):
    def __init__(self, ids: Tensor, code_folder: str) -> None:
        super().__init__()
        self.ids, self.code_folder = ids, code_folder
        self.rows, self.time = ids.shape
        self.nodes: list[Node] = []
        self.boundaries: list[Boundary] = []
        self._latest: dict[tuple[Any, ...], Node] = {}
        self._writes: dict[int, list[Node]] = {}
        self._alive: list[Tensor] = []  # Kept alive, so that no address is reused.
        self._watching = True
        self._add(Site(("ids", ()), 0, False, 0), [], ids)

    def record(self, function: Callable[[], Any]) -> Any:
        profiler = sys.getprofile()
        sys.setprofile(self._on_python_call)
        try:
            result = self.run(function)
        finally:
            sys.setprofile(profiler)
        # One step of a loop over time may have an axis of that length too: one query's scores.
        made = Counter(node.site.place for node in self.nodes)
        for node in self.nodes:
            node.axes = node.axes if made[node.site.place] < self.time else None
        return result

    def node_of(self, tensor: Tensor) -> Node | None:
        return self._latest.get(_identity(tensor)) or self._last_write(tensor)

    def view(self, node: Node, value: Tensor | None = None) -> Tensor:
        """Returns a full-sequence node's value as (rows, time, width)."""
        assert node.axes and node.value is not None
        tensor = node.value if value is None else value
        return node.axes.view(tensor, self.rows, self.time).flatten(2)

    def width(self, node: Node) -> int:
        """Returns a full-sequence node's floats per position, and 0 for any other node."""
        whole = node.axes and node.value is not None and node.value.is_floating_point()
        return node.value.numel() // self.ids.numel() if whole and node.value is not None else 0

    def descendants(self, sources: Iterable[Node], avoiding: Iterable[Node] = ()) -> set[Node]:
        """Returns the sources and all that depends on them, by paths outside `avoiding`."""
        blocked = set(avoiding)
        reached = set(sources) - blocked
        for node in self.nodes:
            if node not in blocked and not reached.isdisjoint(node.parents):
                reached.add(node)
        return reached

    def ancestors(self, targets: Iterable[Node]) -> set[Node]:
        """Returns all that the targets depend on."""
        reached = {parent for target in targets for parent in target.parents}
        for node in reversed(self.nodes):
            if node in reached:
                reached.update(node.parents)
        return reached

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._watching:
            return func(*args, **kwargs)
        name = name_of(func)
        call = self.next_call(name)
        inputs = list(tensors_in((args, kwargs)))
        in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if name.endswith("_like") or name.startswith("new_"):
            inputs = []
        read = [
            self.node_of(tensor)
            if name == "__setitem__" and not slot
            else self._read(tensor, Site(*call, True, slot))
            for slot, tensor in enumerate(inputs[: 1 if name in _FIRST_ARGUMENT_ONLY else None])
        ]
        result = call_cleanly(func, args, kwargs)
        if not (parents := [node for node in read if node]):
            return result
        if in_place:
            self._write(inputs[0], Site(*call, False, 0), parents, result is not None)
            return result
        for slot, tensor in enumerate(tensors_in(result)):
            known = self._latest.get(_identity(tensor))
            if known and known.memory == self._memory(tensor):
                continue  # the same view of the same values, as `float()` of a float gives
            node = self._add(Site(*call, False, slot), parents, tensor)
            if name in PRODUCTS and len(parents) == 1:
                node.is_layer = inputs[read.index(parents[0])].shape[-1] not in (COEFFICIENTS, DIM)
        return result

    def _memory(self, tensor: Tensor) -> Memory:
        return _storage(tensor), len(self._writes.get(_storage(tensor), ()))

    def _last_write(self, tensor: Tensor) -> Node | None:
        return self._writes.get(_storage(tensor), [None])[-1]

    def _read(self, tensor: Tensor, site: Site) -> Node | None:
        """A tensor that was filled in piece by piece becomes a node where it is next read."""
        node, write = self._latest.get(_identity(tensor)), self._last_write(tensor)
        if write is None or (node and node.memory == write.memory):
            return node
        return self._add(site, [*filter(None, (node, write))], tensor)

    def _write(self, tensor: Tensor, site: Site, parents: list[Node], returned: bool) -> None:
        writes = self._writes.setdefault(_storage(tensor), [])
        parents = parents + writes[-1:]
        writes.append(parents[0])  # holds the place, so that the new node's memory counts it
        writes[-1] = self._add(site, parents, tensor, returned)

    def _add(self, site: Site, parents: list[Node], tensor: Tensor, whole: bool = True) -> Node:
        self._alive.append(tensor)
        node = Node(len(self.nodes), site, parents, None, self._memory(tensor))
        if whole:
            node.value, node.axes = tensor.clone(), Axes.find(tensor.shape, self.rows, self.time)
            self._latest[_identity(tensor)] = node
        self.nodes.append(node)
        return node

    def _on_python_call(self, frame: FrameType, event: str, result: Any) -> None:
        if event in ("call", "return") and frame.f_code.co_filename.startswith(self.code_folder):
            self._watching = False
            held = tensors_in(result if event == "return" else dict(frame.f_locals))
            memories = {self._memory(tensor) for tensor in held if tensor.layout == torch.strided}
            self.boundaries.append(Boundary(frame.f_code.co_qualname, event == "return", memories))
            self._watching = True
