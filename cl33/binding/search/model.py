"""A foreign module behind our protocol, by acting at the sites that the search found."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from cl33.algebra import DIM
from cl33.binding.search.readout import Readout
from cl33.binding.search.runner import Runner
from cl33.binding.search.sites import Hook, Site, Stop
from cl33.binding.search.stage import Stage
from cl33.binding.search.streams import Stream
from cl33.binding.search.trace import Node
from cl33.errors import AuditError, Unsupported
from cl33.record import Edit, Record, shuffled_order

Hooks = list[tuple[Site, Hook]]


def capture(runner: Runner, ids: Tensor, streams: Sequence[Stream]) -> list[Tensor]:
    """Runs the pass only until it has made all of these."""
    seen: dict[Stream, Tensor] = {}

    def keep(stream: Stream) -> Hook:
        def hook(tensor: Tensor) -> None:
            seen[stream] = stream.read(tensor, *ids.shape)
            if seen.keys() >= set(streams):
                raise Stop

        return hook

    runner.hooked(ids, [(stream.site, keep(stream)) for stream in set(streams)])
    return [seen[stream] for stream in streams]


def putting(stage: Sequence[Stream], record: Sequence[Tensor]) -> Hooks:
    def put(stream: Stream, values: Tensor) -> Hook:
        return lambda tensor: stream.write(tensor, values)

    return [(one.site, put(one, values)) for one, values in zip(stage, record, strict=True)]


class ForeignModel:
    def __init__(self, runner: Runner, stage: Stage, readout: Readout, context: int) -> None:
        self.runner, self.stage, self.readout = runner, stage, readout
        self.vocab_size, self.context = runner.vocab_size, context

    @property
    def embedding(self) -> Tensor:
        return self.runner.embedding

    @property
    def head_weight(self) -> Tensor:
        if self.readout.head is None:
            raise Unsupported("the model's head is not one matrix and a bias")
        return self.readout.head.weight

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        if edit is None:
            return self.runner.logits(ids)
        # An edit needs the whole record, and the code may use one stream before it makes the next.
        logits = self.runner.hooked(ids, putting(self.stage, edit(self.emit(ids))))
        assert logits is not None
        return logits

    def emit(self, ids: Tensor) -> Record:
        return Record(*capture(self.runner, ids, self.stage))

    def read(self, record: Record, cut: str | None = None) -> Tensor:
        hooks = self._cutting(record, cut) if cut else []
        if self.readout.head is None:
            logits = self._readout_pass(record, hooks)
            assert logits is not None
            return logits
        features = self._until(record, self.readout.head.features, hooks)
        return features.reshape(*record.Bs.shape[:2], -1)

    def head(self, features: Tensor, vocabulary: slice = slice(None)) -> Tensor:
        if (head := self.readout.head) is None:
            return features[..., vocabulary]
        return F.linear(features, head.weight[vocabulary], head.bias[vocabulary])

    def rotors(self, record: Record) -> Tensor:
        node = _found(self.readout.rotors, "no one tensor holds rotors as the scan applies them")
        assert node.axes
        rotors = node.axes.view(self._until(record, node.site, []), *record.Bs.shape[:2])
        return rotors.reshape(*record.Bs.shape[:3], DIM, DIM)

    def _cutting(self, record: Record, cut: str) -> Hooks:
        if cut == "eta_off":
            node = _found(self.readout.attended, "no one tensor carries the attention's output")
            return [(node.site, _replacing(None))]
        if cut == "scan_pinned":
            scanned = torch.zeros_like(record.Bs)
        elif cut == "scan_shuffled":
            scanned = record.Bs[:, shuffled_order(record.Bs.shape[1])]
        else:
            raise Unsupported(f"the readout has no cut named {cut}")
        # The scan runs on the changed Bs, and only its result goes into a pass on the true record.
        node = _found(self.readout.states, "no one tensor carries the scan's states onwards")
        states = self._until(record._replace(Bs=scanned), node.site, [])
        return [(node.site, _replacing(states))]

    def _until(self, record: Record, site: Site, hooks: Hooks) -> Tensor:
        kept = []

        def stop(tensor: Tensor) -> None:
            kept.append(tensor)
            raise Stop

        self._readout_pass(record, [*hooks, (site, stop)], site)
        return kept[0]

    def _readout_pass(self, record: Record, hooks: Hooks, end: Site | None = None) -> Tensor | None:
        """The model's own pass on blank ids, with the record put in and the emitter idle."""
        ids = record.Bs.new_zeros(record.Bs.shape[:2], dtype=torch.int64)
        # The scan may come before Bq and Bk are made.
        early = end is not None and (self.readout.head is None or end != self.readout.head.features)
        streams = putting(self.stage, record)
        try:
            with self._emitter_skipped():
                return self.runner.hooked(ids, [*streams[: 1 if early else 3], *hooks])
        except AuditError as error:
            raise Unsupported(f"the readout cannot run alone ({error})") from error

    @contextmanager
    def _emitter_skipped(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.readout.emitter_blocks:
                stack.enter_context(patch.object(block, "forward", lambda x, *_, **__: x))
            yield


def _found(node: Node | None, otherwise: str) -> Node:
    if node is None:
        raise Unsupported(f"in this model's code {otherwise}")
    return node


def _replacing(values: Tensor | None) -> Hook:
    def hook(tensor: Tensor) -> None:
        tensor.zero_() if values is None else tensor.copy_(values)

    return hook
