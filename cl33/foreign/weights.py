"""A checkpoint with code beside it: binds that code, proves our path, or falls back on a script."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from cl33.bundle.checkpoints import ARCHITECTURE, Checkpoint, leaves
from cl33.bundle.manifest import sha256
from cl33.bundle.slices import Slice
from cl33.bundle.tree import File
from cl33.errors import AuditError, IntegrityError, Unbound
from cl33.foreign import proof
from cl33.foreign.adapter import AdapterBinding
from cl33.foreign.fallback import ScriptBinding
from cl33.foreign.routes import Proved, StandIn
from cl33.foreign.search import Mismatch
from cl33.foreign.search.binder import FoundBinding
from cl33.foreign.witness.code import BOTTLENECK_SCRIPT, READOUT_SCRIPT, Code, code_files
from cl33.foreign.witness.run import AGREEMENT
from cl33.foreign.witness.script import Script
from cl33.foreign.witness.wikitext import run_on_wikitext
from cl33.measure import structure
from cl33.measure.devices import batch_rows
from cl33.measure.figure import Figure
from cl33.measure.protocol import BoundProbe
from cl33.models.binding import Binding, Route
from cl33.models.weights import Weights

CONTEXT_KEYS = (
    *("context", "context_length", "max_seq_len", "max_position_embeddings", "block_size"),
    *("n_positions", "n_ctx", "max_len", "ctx", "seq_len"),
)


class ForeignWeights(Weights):
    source: File

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.findings: dict[str, Any] = {}  # How far the search got, for `cl33 doctor`.
        self._scripts: dict[str, Script] = {}  # These and their runs outlast `unload`.
        self._caution = ""  # Set if an adapter is used although no script could confirm it.
        self._ops_off_gap: Figure | None = None

    @cached_property
    def _code(self) -> Code:
        return Code(self.source.tree, self.settings.trust_code, self.device)

    def script(self, decodes: bool = False) -> Script | None:
        """Returns the release's script for Claim 1, or with `decodes` for Claim 2."""
        name = READOUT_SCRIPT if decodes else BOTTLENECK_SCRIPT
        if name not in self.source.tree.hashes:
            return None
        files = [self.source, *filter(None, [self.probe_file] * decodes)]
        return self._scripts.setdefault(name, Script(self._code, name, files, self.printed))

    def ground_truth(self, decodes: bool = False) -> Script | None:
        """Returns the script that our path is held to. Our own classes are held to none."""
        # Reading the files first keeps a damaged one from being laid at the script's door.
        adapter, files = self.settings.adapter, [self.checkpoint]
        files += [self.probe_checkpoint] if decodes else []
        is_ours = ARCHITECTURE in files[-1].config and (decodes or not adapter)
        if is_ours or not (script := self.script(decodes)):
            return None
        # An adapter is the cure for a script that cannot be run or watched here.
        if adapter and (cause := proof.obstacle(script)):
            self._caution = f"{adapter.name} could not be held against the script: {cause}"
            self.notes[self._caution] = None
            return None
        if script.name in self._code.withheld:
            raise self._code.trust_error()
        return script

    def route(self, rows: Slice, decodes: bool = False) -> Route:
        """This is the one place that chooses between our path and the script."""
        if not (script := self.ground_truth(decodes)):
            route, caution = Route(), self.probe.caution if decodes else ""
            route.caution = "; ".join(filter(None, (caution, self._caution)))
            return route
        try:
            key = f"proof by {script.name} at length {rows.ids.shape[1]}"
            self.once(key, partial(self._prove_at_length, script, rows))
        except AuditError as error:
            self.notes[str(error)] = None
            return StandIn(script, rows, error)
        if decodes:
            return Proved(script, rows, self.probe.caution)
        gap = self._ops_off_gap
        return Proved(script, rows, "", gap, gap is not None and gap > AGREEMENT)

    def _prove_at_length(self, script: Script, rows: Slice) -> None:
        """Loading proves our path on the stored rows, so only longer ones need more."""
        if isinstance(binding := self.binding, ScriptBinding):
            raise binding.problem
        probe = self.probe if script.decodes else None
        if rows.ids.shape[1] > script.stored.ids.shape[1]:
            with self._or_unbound(self.name):
                if probe:
                    proof.of_probe(probe, script, rows, self._size(binding, rows), self.proved)
                else:
                    self._prove_model(script, rows, binding)

    def _bind(self) -> Binding:
        checkpoint, adapter = self.checkpoint, self.settings.adapter
        if script := self.ground_truth():  # Its logits are checked, as a buffer may hold NaNs.
            return self._bind_by_script(script)
        if ARCHITECTURE in checkpoint.config and not adapter:
            return super()._bind()
        checkpoint.require_finite()
        if adapter:
            return AdapterBinding(self._code, adapter, checkpoint, self._context)
        binding = FoundBinding(self._context, self.findings)
        try:
            binding.bind_without_a_script(self._code, checkpoint)
        except (AuditError, RuntimeError) as error:  # torch's own errors are RuntimeErrors.
            unbound = Unbound(checkpoint.name, error)
            raise self._code.trust_error() if self._code.withheld else unbound from error
        return binding

    def _bind_by_script(self, script: Script) -> Binding:
        """Returns the first binding that passes the proof, or else the script itself."""
        proof.run_ahead(script)
        adapter, problem, context = self.settings.adapter, None, self._context
        adapted = adapter and partial(AdapterBinding, self._code, adapter, self.checkpoint, context)
        searches = (
            partial(FoundBinding(context, self.findings).bind_as_the_script_does, script, run)
            for run in script.fitting_runs()
        )
        for attempt in [adapted] if adapted else searches:
            try:
                with self._or_unbound(self.name, IntegrityError):
                    self._prove_model(script, script.stored, binding := attempt())
                return binding
            except Unbound as error:  # Whatever stops the search, the script can still be judged.
                problem = error
        return ScriptBinding(script, context, problem or Unbound(self.name, script.why_unusable))

    def _prove_model(self, script: Script, rows: Slice, binding: Binding) -> None:
        """An ops-off that differs is a finding where we found Bs, and an adapter's fault else."""
        size, is_found = self._size(binding, rows), isinstance(binding, FoundBinding)
        gap, evidence = proof.of_model(binding.model, script, rows, size, self.proved, is_found)
        gap.worst = f"the ops-off of {script.name} is not what zeroing Bs gives"
        gap.worst += getattr(binding, "other_cut", "")
        self._ops_off_gap = gap
        binding.evidence.insert(2, evidence)

    def _bind_probe(self, checkpoint: Checkpoint) -> BoundProbe:
        proof.run_ahead(script := self.ground_truth(decodes=True))
        binding = self.binding
        if ARCHITECTURE in checkpoint.config or not hasattr(binding, "probe"):
            return super()._bind_probe(checkpoint)
        checkpoint.require_finite()
        with self._or_unbound(checkpoint.name):
            bound: BoundProbe = binding.probe(checkpoint, script)
            self.evidence += filter(None, [bound.evidence])
            if script:
                size = self._size(binding, script.stored)
                self.evidence += [proof.of_probe(bound, script, script.stored, size, self.proved)]
        return bound

    @contextmanager
    def _or_unbound(self, name: str, also: type[Exception] | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_told = isinstance(error, Unbound | IntegrityError | torch.OutOfMemoryError)
            if is_told and type(error) is not also:
                raise
            gap = error.gap if isinstance(error, Mismatch) else None
            found = None if gap is None else structure.gap_figure(gap, "a sample", str(error))
            raise Unbound(name, error, found) from None

    @cached_property
    def _context(self) -> int:
        """Guesses the context length from the config. It is used only to cut new text into rows."""
        found = leaves(self.checkpoint.config)
        sizes = {path[-1]: value for path, value in found if type(value) is int and value > 6}
        return next((sizes[key] for key in CONTEXT_KEYS if key in sizes), 1024)

    def _size(self, binding: Binding, rows: Slice) -> int:
        parameters = sum(one.numel() for one in binding.module.parameters())
        return self.settings.batch_rows or batch_rows(self.device, rows.ids.shape[1], parameters)

    @property
    def parameters(self) -> int:
        is_script = isinstance(self.binding, ScriptBinding)
        return self.checkpoint.parameters if is_script else super().parameters

    def switch_gap(self, ids: torch.Tensor) -> Figure:
        if not (switch := getattr(self.binding, "switch", None)):
            return super().switch_gap(ids)
        return structure.switch_gap(self.binding.model, switch.logits, ids, self.device)

    @cached_property
    def authors_wikitext(self) -> Slice | str:  # type: ignore[override]
        return run_on_wikitext(script) if (script := self.ground_truth()) else ""

    def fingerprint(self, with_probe: bool) -> dict[str, str]:
        files = (File(self.source.tree, name) for name in code_files(self.source.tree))
        found = super().fingerprint(with_probe) | {file.name: file.sha256 for file in files}
        adapter = self.settings.adapter
        return found | ({"the adapter": sha256(adapter)} if adapter else {})
