"""One checkpoint and its probe on one device, loaded when first needed and at most once."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from cl33.bundle.checkpoints import ARCHITECTURE, Checkpoint, read_checkpoint, read_model
from cl33.bundle.hub_model import HubModel
from cl33.bundle.settings import Settings
from cl33.bundle.slices import Slice
from cl33.bundle.tree import CONFIG_FILE, File
from cl33.errors import ADAPTER_HELP, AuditError, IntegrityError, NoRecord, Unsupported
from cl33.measure.devices import available_device, batch_rows, use_true_fp32
from cl33.measure.figure import Figure, Sums
from cl33.measure.protocol import BoundProbe
from cl33.memo import Memo
from cl33.models.binding import Binding, Route
from cl33.models.hub import HubBinding
from cl33.models.own import OwnBinding, has_our_tensors, own_probe

# The sums of rows that were scored on the way to loading, by the pass's name and the row's ids.
ScoredRows = dict[tuple[str, bytes], Sums]
T = TypeVar("T")
UNTRAINED_SPREAD = 0.02


class Weights:
    """`source` is a checkpoint file, or a plain model on the Hub, by its name or its pins.

    A checkpoint that has code beside it is opened by a subclass, in `foreign/`.
    """

    # WikiText as the model's author cuts it, or else why that failed, if it was tried.
    authors_wikitext: Slice | str = ""

    def __init__(
        self, source: File | HubModel | str, probe: File | None, device: str, settings: Settings
    ) -> None:
        self.pinned = source if isinstance(source, HubModel) else None
        self.source = source if isinstance(source, File) else str(source)
        self.probe_file, self.settings = probe, settings
        self.name = source.name if isinstance(source, File) else str(source)
        self.device = available_device(device)
        self.evidence: list[str] = []
        self.training: dict[str, Any] = {}  # What the checkpoint says of its step, seed and recipe.
        self.notes: dict[str, None] = {}  # What a reader of the run should know.
        self.printed: dict[str, str] = {}  # What the model's own scripts printed, by their command.
        self.proved: ScoredRows = {}
        self._loaded = Memo()

    def once(self, key: str, make: Callable[[], T]) -> T:
        """Loads something on first use, with full fp32 precision switched on."""
        if key not in self._loaded:
            use_true_fp32()
        return self._loaded.once(key, make)

    def unload(self) -> None:
        if self._loaded:
            self._loaded.clear()
            gc.collect()  # A model and its hooks refer to each other.

    @property
    def checkpoint(self) -> Checkpoint:
        if self.pinned:
            return Checkpoint(self.name, self.modules.state_dict(), {})
        if isinstance(file := self.source, str):
            raise Unsupported(f"{file} is a model on the Hub, with no checkpoint file")
        return self.once("checkpoint", lambda: read_model(file))

    def require_record(self) -> None:
        """Raises `NoRecord` for a ledger's plain model, so that no claim is judged on it."""
        if self.pinned:
            raise NoRecord(f"{self.pinned.repository} is a plain model, with no operator record")

    @property
    def modules(self) -> nn.Module:
        """The module that a cut's names are relative to."""
        return self.binding.module

    @property
    def probe_checkpoint(self) -> Checkpoint:
        self.require_record()
        if (file := self.probe_file) is None:
            raise AuditError(f"{self.name}: no probe is named for this checkpoint")
        return self.once("probe file", lambda: read_checkpoint(file.verified(), file.name))

    @property
    def binding(self) -> Binding:
        def make() -> Binding:
            if self.pinned:
                name = f"{self.pinned.repository}@{self.pinned.verified.commit}"
                return HubBinding(name, self.device)
            if isinstance(self.source, str):
                return HubBinding(self.source, self.device)
            self.training = self.checkpoint.training
            return self._bind()

        binding = self.once("binding", make)
        self.evidence = binding.evidence
        return binding

    def _bind(self) -> Binding:
        self.checkpoint.require_finite()
        if ARCHITECTURE not in self.checkpoint.config and not has_our_tensors(self.checkpoint):
            raise AuditError(
                f"{self.name}: not a checkpoint of cl33's own model, and no Python file is listed"
                f" beside it; add the model's code, or {ADAPTER_HELP}"
            )
        return OwnBinding(self.checkpoint, self.device)

    def route(self, rows: Slice, decodes: bool = False) -> Route:
        """Says where the figures on these rows come from: the model's, or the probe's."""
        return Route()

    def switch_gap(self, ids: torch.Tensor) -> Figure:
        raise Unsupported("the model has no ops-off switch of its own")

    @property
    def parameters(self) -> int:
        return sum(one.numel() for one in self.modules.parameters())

    def batch_rows(self, length: int) -> int:
        return self.settings.batch_rows or batch_rows(self.device, length, self.parameters)

    @property
    def probe(self) -> BoundProbe:
        return self.once("probe", self._load_probe)

    def _bind_probe(self, checkpoint: Checkpoint) -> BoundProbe:
        emit = self.binding.model.emit
        checkpoint.require_finite()
        if ARCHITECTURE not in checkpoint.config:
            raise AuditError(f"{checkpoint.name}: not a probe that cl33 trained; {ADAPTER_HELP}")
        return BoundProbe(own_probe(checkpoint, self.device), emit)

    def _load_probe(self) -> BoundProbe:
        bound, model = self._bind_probe(checkpoint := self.probe_checkpoint), self.binding.model
        ids = torch.zeros(1, 8, dtype=torch.int64, device=self.device)
        probe, record = bound.decoder, (bound.emit(ids).captured().shape[-1], model.vocab_size)
        if (probe.record_width, probe.vocab_size) != record:
            raise IntegrityError(
                f"{checkpoint.name}: maps {probe.record_width} inputs to {probe.vocab_size} tokens,"
                f" but the record has {record[0]} floats and the vocabulary {record[1]}"
            )
        return bound

    def fingerprint(self, with_probe: bool) -> dict[str, str]:
        """Returns the verified hashes of all the files that a pass depends on."""
        if isinstance(self.source, str):
            assert isinstance(self.binding, HubBinding)
            return {"model": self.binding.sha256}
        config = self.source.sibling(CONFIG_FILE)
        files = [self.source, *[config] * (config.name in config.tree.hashes)]
        files += [self.probe_file] if with_probe and self.probe_file else []
        return {file.name: file.sha256 for file in files}

    @contextmanager
    def untrained(self, seed: int = 0) -> Iterator[None]:
        """Temporarily resets the weights: small random matrices, unit gains, no bias."""
        parameters = dict(self.binding.module.named_parameters())
        if not parameters:
            raise Unsupported("the adapter does not show the model's parameters")
        trained = {name: parameter.data for name, parameter in parameters.items()}
        random = torch.Generator().manual_seed(seed)
        try:
            for name, parameter in parameters.items():
                if parameter.ndim >= 2:
                    fresh = UNTRAINED_SPREAD * torch.randn(parameter.shape, generator=random)
                    parameter.data = fresh.to(parameter.data)
                elif name.endswith(("weight", "bias")):
                    parameter.data = torch.full_like(parameter.data, name.endswith("weight"))
            yield
        finally:
            for name, parameter in parameters.items():
                parameter.data = trained[name]
