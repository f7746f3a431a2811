"""Implements `OperatorModel` for a foreign module, with hooks on the tensors that were found."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cl33.errors import AuditError, Unsupported
from cl33.foreign.search.readout import Readout
from cl33.foreign.search.runner import Runner
from cl33.foreign.search.sites import Hook, Site
from cl33.foreign.search.stage import Stage
from cl33.foreign.search.streams import Stream
from cl33.foreign.witness.tensors import Stop
from cl33.oplm.algebra import DIM
from cl33.oplm.record import Edit, Record, shuffled_order

Hooks = list[tuple[Site, Hook]]


def capture(
    runner: Runner, ids: Tensor, streams: Sequence[Stream], hooks: Sequence[tuple[Site, Hook]] = ()
) -> list[Tensor]:
    """Runs a pass only until it has made all of these streams, and returns them."""
    seen: dict[Stream, Tensor] = {}

    def keep(stream: Stream) -> Hook:
        def hook(tensor: Tensor) -> None:
            seen[stream] = stream.read(tensor, *ids.shape)
            if seen.keys() >= set(streams):
                raise Stop

        return hook

    runner.hooked(ids, [*hooks, *((stream.site, keep(stream)) for stream in set(streams))])
    return [seen[stream] for stream in streams]


def zeroed_logits(runner: Runner, streams: Sequence[Stream], ids: Tensor) -> Tensor:
    def zero(stream: Stream) -> Hook:
        return lambda tensor: stream.write(tensor, stream.read(tensor, *ids.shape).zero_())

    logits = runner.hooked(ids, [(stream.site, zero(stream)) for stream in streams])
    assert logits is not None
    return logits


def _putting(stage: Stage, record: Record) -> Hooks:
    def put(stream: Stream, values: Tensor) -> Hook:
        return lambda tensor: stream.write(tensor, values)

    return [(one.site, put(one, values)) for one, values in zip(stage, record, strict=True)]


def _editing(stage: Stage, ids: Tensor, edit: Edit) -> Hooks:
    """Returns hooks that wait for the last stream, and then edit all three in place."""
    held: dict[Stream, Tensor] = {}

    def hold(stream: Stream) -> Hook:
        def hook(tensor: Tensor) -> None:
            held[stream] = tensor
            if len(held) == len(stage):
                record = edit(Record(*(one.read(held[one], *ids.shape) for one in stage)))
                for one, values in zip(stage, record, strict=True):
                    one.write(held[one], values)

        return hook

    return [(stream.site, hold(stream)) for stream in stage]


class ForeignModel:
    """`edits_in_one_pass` is false for code that uses one stream before it makes the next."""

    def __init__(
        self, runner: Runner, stage: Stage, edits_in_one_pass: bool, readout: Readout, context: int
    ) -> None:
        self.runner, self.stage, self.readout = runner, stage, readout
        self.edits_in_one_pass = edits_in_one_pass
        self.vocab_size, self.context = runner.vocab_size, context

    @property
    def embedding(self) -> Tensor:
        return self.runner.embedding

    def forward(self, ids: Tensor, edit: Edit | None = None) -> Tensor:
        if edit is None:
            return self.runner.logits(ids)
        if self.edits_in_one_pass:
            hooks = _editing(self.stage, ids, edit)
        else:
            hooks = _putting(self.stage, edit(self.emit(ids)))
        logits = self.runner.hooked(ids, hooks)
        assert logits is not None
        return logits

    def emit(self, ids: Tensor) -> Record:
        return Record(*capture(self.runner, ids, self.stage))

    def read(self, record: Record, cut: str | None = None) -> Tensor:
        logits = self._readout_pass(record, self._cutting(record, cut) if cut else [])
        assert logits is not None
        return logits

    def head(self, features: Tensor) -> Tensor:
        return features

    def rotors(self, record: Record) -> Tensor:
        if self.readout.rotors is None:
            raise Unsupported("in this model's code no one tensor holds the rotors that it scans")
        site, axes = self.readout.rotors
        rotors = axes.view(self._until(record, [site])[0], *record.Bs.shape[:2])
        return rotors.reshape(*record.Bs.shape[:3], DIM, DIM).float()

    def _cutting(self, record: Record, cut: str) -> Hooks:
        if cut == "eta_off":
            sites = _found(self.readout.attended, "the attention's output")
            return [(site, _replacing(None)) for site in sites]
        if cut == "scan_pinned":
            scanned = torch.zeros_like(record.Bs)
        elif cut == "scan_shuffled":
            scanned = record.Bs[:, shuffled_order(record.Bs.shape[1])]
        else:
            raise Unsupported(f"the readout has no cut named {cut}")
        # The scan runs on the changed Bs, and only its results go into a pass on the true record.
        sites = _found(self.readout.states, "the scan's states")
        results = self._until(record._replace(Bs=scanned), sites)
        return list(zip(sites, map(_replacing, results), strict=True))

    def _until(self, record: Record, sites: list[Site]) -> list[Tensor]:
        """Runs the readout until it has computed these tensors, and returns copies of them."""
        kept: dict[Site, Tensor] = {}

        def keep(site: Site) -> Hook:
            def hook(tensor: Tensor) -> None:
                kept[site] = tensor.clone()
                if len(kept) == len(sites):
                    raise Stop

            return hook

        self._readout_pass(record, [(site, keep(site)) for site in sites])
        return [kept[site] for site in sites]

    def _readout_pass(self, record: Record, hooks: Hooks) -> Tensor | None:
        """Runs the model on dummy ids, with this record put in."""
        ids = record.Bs.new_zeros(record.Bs.shape[:2], dtype=torch.int64)
        streams = _putting(self.stage, record)
        try:  # A pass that stops at the scan may end before Bq and Bk are made.
            return self.runner.hooked(ids, [streams[0], *hooks], optional=streams[1:])
        except AuditError as error:
            raise Unsupported(f"the readout cannot run alone ({error})") from error


def _found(sites: list[Site], part: str) -> list[Site]:
    if not sites:
        raise Unsupported(
            f"in this model's code {part} cannot be cut whole and alone; an adapter's `read` can"
            " name the place (docs/adapters.md)"
        )
    return sites


def _replacing(values: Tensor | None) -> Hook:
    def hook(tensor: Tensor) -> None:
        tensor.zero_() if values is None else tensor.copy_(values)

    return hook
