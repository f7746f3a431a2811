"""One checkpoint and its probe on one device, loaded when first needed and at most once."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from cl33.bundle.checkpoints import ARCHITECTURE, Checkpoint, read_checkpoint, read_model
from cl33.bundle.hub_model import HubModel
from cl33.bundle.manifest import sha256
from cl33.bundle.settings import Settings
from cl33.bundle.tree import CONFIG_FILE, File
from cl33.errors import AuditError, IntegrityError, NoRecord, Unsupported
from cl33.foreign.witness.code import BOTTLENECK_SCRIPT, code_files
from cl33.foreign.witness.process import Testimony
from cl33.measure.devices import available_device, batch_rows, use_true_fp32
from cl33.measure.protocol import BoundProbe, Decoder
from cl33.models.hub import HubBinding
from cl33.models.own import own_probe
from cl33.runtime.bindings import Binding, Emit, bind
from cl33.runtime.memo import Memo

T = TypeVar("T")
UNTRAINED_SPREAD = 0.02


class Weights:
    """`source` is a checkpoint file, or a plain model on the Hub, by its name or its pins."""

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
        self.testimonies: dict[str, Testimony] = {}  # The author's script's output, by slice.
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
        binding = self.binding
        return binding.network if isinstance(binding, HubBinding) else binding.module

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
            # With a script, its logits are checked instead, since an unused buffer may hold NaNs.
            if BOTTLENECK_SCRIPT not in self.source.tree.hashes:
                _require_finite(self.checkpoint)
            self.training = self.checkpoint.training
            return bind(self.source, self.checkpoint, self.device, self.settings)

        binding = self.once("binding", make)
        self.evidence = binding.evidence
        return binding

    def batch_rows(self, length: int) -> int:
        parameters = sum(one.numel() for one in self.binding.module.parameters())
        return self.settings.batch_rows or batch_rows(self.device, length, parameters)

    @property
    def probe(self) -> BoundProbe:
        return self.once("probe", self._load_probe)

    def _load_probe(self) -> BoundProbe:
        checkpoint, model = self.probe_checkpoint, self.binding.model
        assert self.probe_file
        _require_finite(checkpoint)
        probe: Decoder
        emit: Emit
        if ARCHITECTURE in checkpoint.config:
            probe, emit = own_probe(checkpoint, self.device), model.emit
        else:
            probe, emit = self.binding.probe(self.probe_file, checkpoint)
        ids = torch.zeros(1, 8, dtype=torch.int64, device=self.device)
        record = (emit(ids).captured().shape[-1], model.vocab_size)
        if (probe.record_width, probe.vocab_size) != record:
            raise IntegrityError(
                f"{checkpoint.name}: maps {probe.record_width} inputs to {probe.vocab_size} tokens,"
                f" but the record has {record[0]} floats and the vocabulary {record[1]}"
            )
        return BoundProbe(probe, emit)

    def fingerprint(self, with_probe: bool) -> dict[str, str]:
        """Returns the verified hashes of all the files that a pass depends on."""
        if isinstance(self.source, str):
            assert isinstance(self.binding, HubBinding)
            return {"model": self.binding.sha256}
        tree = self.source.tree
        files = [self.source, *(File(tree, name) for name in code_files(tree))]
        files += [one] if (one := self.source.sibling(CONFIG_FILE)).name in tree.hashes else []
        files += [self.probe_file] if with_probe and self.probe_file else []
        adapter: Path | None = self.settings.adapter
        return {file.name: file.sha256 for file in files} | (
            {"the adapter": sha256(adapter)} if adapter else {}
        )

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


def _require_finite(checkpoint: Checkpoint) -> None:
    if broken := checkpoint.not_finite():
        raise AuditError(f"{checkpoint.name}: {broken[0]} holds a NaN or an infinity")
