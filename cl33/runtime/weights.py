"""One checkpoint and its probe on one device, loaded when first needed and at most once."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from cl33.bundle.checkpoints import ARCHITECTURE, Checkpoint, read_checkpoint, read_model
from cl33.bundle.hub_model import HubModel
from cl33.bundle.manifest import sha256
from cl33.bundle.settings import Settings
from cl33.bundle.slices import Slice
from cl33.bundle.tree import CONFIG_FILE, File
from cl33.errors import AuditError, IntegrityError, NoRecord, Unsupported
from cl33.foreign.witness.code import BOTTLENECK_SCRIPT, READOUT_SCRIPT, Code, code_files
from cl33.measure.devices import available_device, batch_rows, use_true_fp32
from cl33.measure.figure import Figure
from cl33.measure.protocol import BoundProbe
from cl33.models.hub import HubBinding
from cl33.models.own import OwnBinding, own_probe
from cl33.runtime import proof
from cl33.runtime.bindings import Binding, Unbound, adapt, bind_by_script, bind_without_a_script
from cl33.runtime.fallback import ScriptBinding
from cl33.runtime.memo import Memo
from cl33.runtime.testimony import JudgedScript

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
        self.findings: dict[str, Any] = {}  # How far the search got, for `cl33 doctor`.
        self.ops_off_gap: Figure | None = None  # Between the script's ops-off and zeroing Bs.
        self.caution = ""  # Set if an adapter is used although no script could confirm it.
        self.scripts: dict[str, JudgedScript] = {}  # These and their runs outlast `unload`.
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
            self.training = self.checkpoint.training
            return self._bind()

        binding = self.once("binding", make)
        self.evidence = binding.evidence
        return binding

    def _bind(self) -> Binding:
        checkpoint, adapter, script = self.checkpoint, self.settings.adapter, self.judge()
        if not script:  # With one, its logits are checked: an unused buffer may hold NaNs.
            _require_finite(checkpoint)
        if ARCHITECTURE in checkpoint.config and not adapter:
            return OwnBinding(checkpoint, self.device)
        adapted = partial(adapt, self._code, adapter, checkpoint) if adapter else None
        if script:
            proof.run_ahead(script)
            prove = partial(self._prove_model, script, script.stored)
            return bind_by_script(script, checkpoint, adapted, prove, self.findings)
        if adapted:
            return adapted()
        return bind_without_a_script(self._code, checkpoint, self.findings)

    @cached_property
    def _code(self) -> Code:
        assert isinstance(self.source, File)
        return Code(self.source.tree, self.settings.trust_code, self.device)

    def script(self, decodes: bool = False) -> JudgedScript | None:
        """Returns the release's script for Claim 1, or with `decodes` for Claim 2."""
        name = READOUT_SCRIPT if decodes else BOTTLENECK_SCRIPT
        if not isinstance(self.source, File) or name not in self.source.tree.hashes:
            return None
        files = [self.source, *filter(None, [self.probe_file] * decodes)]
        return self.scripts.setdefault(name, JudgedScript(self._code, name, files))

    def judge(self, decodes: bool = False) -> JudgedScript | None:
        """Returns the script that our path is held to. Our own classes are held to none."""
        if not isinstance(self.source, File):
            return None
        # Reading the files first keeps a damaged one from being laid at the script's door.
        adapter, files = self.settings.adapter, [self.checkpoint]
        files += [self.probe_checkpoint] if decodes else []
        is_ours = ARCHITECTURE in files[-1].config and (decodes or not adapter)
        if is_ours or not (script := self.script(decodes)):
            return None
        # An adapter is the cure for a script that cannot be run or watched here.
        if adapter and (cause := proof.obstacle(script)):
            self.caution = f"{adapter.name} could not be held against the script: {cause}"
            return None
        if script.name in self._code.withheld:
            raise self._code.trust_error()
        return script

    def _prove_model(self, script: JudgedScript, rows: Slice, binding: Binding) -> None:
        size = self._batch_rows(binding, rows.ids.shape[1])
        self.ops_off_gap, evidence = proof.of_model(binding.model, script, rows, size)
        binding.evidence.insert(2, evidence)

    def objection(self, rows: Slice, decodes: bool) -> AuditError | None:
        """Says why these rows must be left to the release's script, if they must."""
        if not (script := self.judge(decodes)):
            return None

        def prove() -> None:
            binding, probe = self.binding, self.probe if decodes else None
            if isinstance(binding, ScriptBinding):
                raise binding.problem
            if rows.ids.shape[1] > script.stored.ids.shape[1]:
                with self._or_unbound():
                    if probe:
                        proof.of_probe(probe, script, rows, self.batch_rows(rows.ids.shape[1]))
                    else:
                        self._prove_model(script, rows, binding)

        try:
            self.once(f"proof by {script.name} at length {rows.ids.shape[1]}", prove)
        except AuditError as error:
            return error
        return None

    @contextmanager
    def _or_unbound(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except (Unbound, IntegrityError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Unbound(name or self.name, error) from None

    def batch_rows(self, length: int) -> int:
        return self._batch_rows(self.binding, length)

    def _batch_rows(self, binding: Binding, length: int) -> int:
        if isinstance(binding, ScriptBinding):
            parameters = self.checkpoint.parameters
        else:
            parameters = sum(one.numel() for one in binding.module.parameters())
        return self.settings.batch_rows or batch_rows(self.device, length, parameters)

    @property
    def probe(self) -> BoundProbe:
        return self.once("probe", self._load_probe)

    def _load_probe(self) -> BoundProbe:
        checkpoint, script = self.probe_checkpoint, self.judge(decodes=True)
        proof.run_ahead(script)
        model = self.binding.model
        _require_finite(checkpoint)
        if ARCHITECTURE in checkpoint.config:
            bound = BoundProbe(own_probe(checkpoint, self.device), model.emit)
        else:
            with self._or_unbound(checkpoint.name):
                bound = self.binding.probe(checkpoint, script)
                self.evidence += filter(None, [bound.evidence])
                if script:
                    size = self.batch_rows(script.stored.ids.shape[1])
                    self.evidence.append(proof.of_probe(bound, script, script.stored, size))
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
