"""The subject of a claim: one checkpoint on one device, and the slice it is evaluated on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from zlib import crc32

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from cl33.bundle.checkpoints import Checkpoint
from cl33.bundle.hub_model import HubModel
from cl33.bundle.probe_scores import stored_top1
from cl33.bundle.release import END_OF_TEXT
from cl33.bundle.settings import Settings
from cl33.bundle.slices import Slice
from cl33.bundle.tree import File
from cl33.cuts import NATIVE, OPS_OFF, SWAP, cut_named, named, public_name
from cl33.errors import AuditError, IntegrityError
from cl33.measure import causality, structure
from cl33.measure.assumptions import CHECKED_POSITIONS, REPEATABLE, require_assumptions
from cl33.measure.decoding import DECODING, SUMS, Decoding, decode_rows, probe_logits
from cl33.measure.edits import Edits, examine
from cl33.measure.figure import Figure, Sums
from cl33.measure.logits import Logits
from cl33.measure.protocol import Decoder, OperatorModel, model_logits
from cl33.measure.scoring import Score, Scorer
from cl33.memo import is_caching
from cl33.models.binding import Route
from cl33.models.weights import Weights
from cl33.oplm.probe import Probe
from cl33.oplm.record import Edit, Record, RecordedText
from cl33.runtime.passes import Passes, RowSums
from cl33.runtime.vocabulary import own_tokenizer, scored_bytes, tokenizer_for

T = TypeVar("T")
MAX_ROW_LENGTH = 65_536
# Two passes give the same loss if they agree to this relative tolerance, which is fp32's rounding.
SAME_NATS = 1e-7


@dataclass(frozen=True)
class Subject:
    """Loads the weights on first use, and caches every result."""

    passes: Passes
    rows: Slice | None = None
    caution: str = ""  # What a reader of any figure on these rows should know.

    @classmethod
    def open(
        cls,
        source: File | HubModel | str,
        probe: File | None = None,
        device: str = "cpu",
        settings: Settings | None = None,
    ) -> "Subject":
        settings = settings or Settings()
        kind: type[Weights] = Weights
        names = source.tree.hashes if isinstance(source, File) else None
        if names and (settings.adapter or any(name.endswith(".py") for name in names)):
            from cl33.foreign.weights import ForeignWeights

            kind = ForeignWeights
        return cls(Passes(kind(source, probe, device, settings)))

    def on(self, rows: Slice, caution: str = "") -> "Subject":
        """Returns the same checkpoint on another slice. The two share their weights and cache."""
        return replace(self, rows=rows, caution=caution)

    @property
    def weights(self) -> Weights:
        return self.passes.weights

    @property
    def device(self) -> torch.device:
        return self.weights.device

    @property
    def checkpoint(self) -> Checkpoint:
        return self.weights.checkpoint

    @property
    def model(self) -> OperatorModel:
        return self.weights.binding.model

    @property
    def probe(self) -> Decoder:
        return self.weights.probe.decoder

    @property
    def slice(self) -> Slice:
        if self.rows is None:
            raise AuditError(f"{self.weights.name}: no slice is named to measure it on")
        return self.rows

    @property
    def ids(self) -> Tensor:
        """The slice's ids as the model and `cross_entropy` take them: int64, on its device."""
        return self.cpu_ids.to(self.device)

    @property
    def cpu_ids(self) -> Tensor:
        """The slice's ids, (rows, length), checked against the model's vocabulary and context."""
        rows, model = self.slice, self.model
        rows.require_vocabulary(model.vocab_size, self.weights.name)
        # A foreign model's context is only guessed from its config, so it is not enforced.
        limit = MAX_ROW_LENGTH if self.weights.binding.context_is_a_guess else model.context
        if rows.ids.shape[1] > limit + 1:
            raise IntegrityError(
                f"{rows.name}: rows of {rows.ids.shape[1]:,} ids are too long for the context of"
                f" {model.context:,} in {self.weights.name}"
            )
        return torch.from_numpy(rows.ids).long()

    def batch(self, rows: list[int]) -> Tensor:
        """Returns these rows of the slice on the model's device."""
        return self._once("ids", lambda: self.cpu_ids)[rows].to(self.device)

    def plan(self, *cuts: str | Edit) -> None:
        """Adds cuts to the next pass over this slice, so that they share the native pass."""
        names = (cut for cut in cuts if isinstance(cut, str))  # A bare function gets its own pass.
        if is_caching():
            self.passes.planned.setdefault(self.slice.name, set()).update(names)

    def score(self, cut: str | Edit = NATIVE) -> Score:
        """Measures next-token loss under a cut. Rows of T + 1 ids score T tokens each."""
        found = (route := self.route()).score(cut, partial(self._our_score, cut))
        return replace(found, caution=_joined(self.caution, route.caution, found.caution))

    def route(self, decodes: bool = False) -> Route:
        """Says where the model's figures on this slice come from, or with `decodes` the probe's."""
        if decodes:
            self.weights.require_record()
        return self.weights.route(self.slice, decodes)

    def _our_score(self, cut: str | Edit) -> Score:
        with named(cut) as name:
            # A user's cut may miss its target. A built-in one that has no effect is a finding.
            made = cut_named(name)
            if may_miss := bool(made.module or made.function):
                self.plan(NATIVE)
            nats = self._scored(name)[:, 0]
        if may_miss and np.allclose(nats, self.score().nats, rtol=SAME_NATS, atol=0):
            raise AuditError(
                f"{public_name(name)}: changes nothing in the loss of any row; the model may not"
                " use what it cuts"
            )
        return Score(nats, np.full(len(nats), self.slice.ids.shape[1] - 1.0))

    def ratio(self, cut: str | Edit) -> Figure:
        """Returns perplexity under a cut over native perplexity, paired by row."""
        self.plan(NATIVE)
        return self.score(cut).perplexity / self.score().perplexity

    def _usable(self, name: str) -> str:
        """Checks that the cut applies to this model, and returns its key in the cache."""
        cut = None if name == SWAP else cut_named(name)
        if name != NATIVE and not (cut and cut.module):
            self.weights.require_record()
        if cut and cut.function:

            def look(size: int) -> str:
                batches = self.cpu_ids[:, :-1].split(size)
                return examine(
                    cut, (self.model.emit(one.to(self.device).long()) for one in batches)
                )

            found = self._once(cut.name, lambda: self.passes.retrying(self.slice, look))
            self.passes.cut_hashes[self.slice, cut.name] = found
        return cut.name if cut else name

    def _scored(self, cut: str) -> Sums:
        passes, rows = self.passes, self.slice
        if rows.ids.shape[1] < 2:
            raise IntegrityError(f"{rows.name}: rows of one id have no next token to score")
        self.route().require_record()
        sums = {cut: passes.of(rows, self._usable(cut))}
        if sums[cut].missing():
            self.require_assumptions()
            for planned in passes.planned.pop(rows.name, ()) if is_caching() else ():
                with suppress(Exception):  # It is raised again when that cut is requested.
                    name = self._usable(planned)
                    sums[name] = passes.of(rows, name)
            self._score_pass(sums, cut)
        return sums[cut].table()

    def _score_pass(self, sums: dict[str, RowSums], wanted: str) -> None:
        """Scores all the cuts batch by batch. A cut that fails does not stop the others."""
        passes, rows = self.passes, self.slice
        scorer = Scorer(self.model, self.cpu_ids, self.device, self.weights.modules)
        missing = {cut: sums[cut].missing() for cut in sorted(sums)}
        failures: dict[str, Exception] = {}

        def step(batch: list[int]) -> str:
            due = [cut for cut in missing if not missing[cut].isdisjoint(batch)]
            for cut, result in scorer.nats(batch, due).items():
                if isinstance(result, Exception):
                    passes.results[rows, cut] = failures[cut] = result
                    del missing[cut]
                else:
                    sums[cut].add(batch, result)
            shown = [cut for cut in (NATIVE, OPS_OFF) if cut in missing and sums[cut].done]
            nats = {cut: sums[cut].mean[0] / (rows.ids.shape[1] - 1) for cut in shown}
            return ", ".join(f"{cut} perplexity {np.exp(min(nats[cut], 700)):.4g}" for cut in shown)

        label = ", ".join(missing) if len(missing) < 4 else f"{len(missing)} cuts"
        passes.run(rows, set().union(*missing.values()), label, step)
        if wanted in failures:
            raise failures[wanted]

    def decode(self, cut: str | Edit = NATIVE) -> Decoding:
        """Runs the probe on the record, under a cut, to predict the token at each position."""

        def ours() -> Decoding:
            with named(cut) as name:
                return self._decoded(self._usable(name))

        found = (route := self.route(decodes=True)).decode(cut, ours)
        return replace(found, caution=_joined(self.caution, route.caution))

    def _decoded(self, cut: str) -> Decoding:
        rows = self.slice
        if cut_named(cut).edit == "inner" or cut_named(cut).module:
            raise AuditError(f"{cut} is no cut of the record, which is all that the probe sees")

        def emit(batch: list[int]) -> Record:
            return self.weights.probe.emit(self.batch(batch))

        def measure(batch: list[int]) -> Sums:
            edit, record = edits.of(cut, batch), emit(batch)
            return decode_rows(self.probe, edit(record) if edit else record, self.batch(batch))

        def so_far(mean: Sums) -> str:
            return f"top-1 {mean[SUMS.index('top1')] / rows.ids.shape[1]:.3f}"

        edits = self._once("edits for the probe", lambda: Edits(emit, len(rows.ids)))
        if self.passes.of(rows, DECODING + cut).missing():
            self.require_assumptions(of_probe=True)
        sums = self.passes.table(rows, DECODING + cut, measure, so_far)
        return Decoding(sums, rows.ids, rows.sources)

    def record(self, text: str) -> RecordedText:
        """Returns the operators that the model emits for a text, with the text's tokens."""
        from cl33.text.tokenizer import spell_in_text
        from cl33.text.windows import typed_slice

        self.weights.require_record()
        tokenizer = tokenizer_for(self.passes, assume=True)
        row = self.on(typed_slice(text, self.model.context, tokenizer))
        record = self.passes.retrying(row.slice, lambda _: self.model.emit(row.batch([0])))
        ids = row.slice.ids[0].tolist()
        Bs, Bq, Bk = (stream[0].cpu() for stream in record)
        return RecordedText(Bs, Bq, Bk, [spell_in_text(one, tokenizer) for one in ids], ids)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that comes with the model's files. Most operator models ship none."""
        return own_tokenizer(self.weights)

    def bits_per_byte(self) -> Figure:
        """Divides the loss by the UTF-8 bytes of the scored text, if the tokenizer is known."""
        return self.score().bits_per_byte(scored_bytes(self.passes, self.slice))

    def stored_top1(self, source: str) -> float:
        """Returns the top-1 accuracy that the probe's file states for one source."""
        return stored_top1(self.weights.probe_checkpoint, source)

    def bypass(self) -> Figure:
        """Runs the swap test on every row, and returns the largest change in a logit."""
        self.plan(NATIVE)  # The test makes that pass anyway.
        gaps, positions = self._scored(SWAP).T
        row = int(gaps.argmax())
        position = int(positions[row])
        token = self.slice.ids[row, position]
        worst = f"the largest change is in row {row}, at position {position} (token {token})"
        covered = f"all {len(gaps):,} rows" if len(gaps) > 1 else "the one row"
        return self._confirmed(structure.gap_figure(gaps[row], covered, worst), Subject.bypass)

    def _confirmed(self, gap: Figure, check: Callable[["Subject"], Figure]) -> Figure:
        """A GPU's kernels need not be repeatable, so its failures are measured again on the CPU."""
        if self.device.type == "cpu" or gap <= REPEATABLE:
            return gap
        weights = self.weights
        twin = Subject.open(weights.pinned or weights.source, None, "cpu", weights.settings)
        found = self._once(f"{check.__name__} on the CPU", lambda: check(twin.on(self.slice)))
        twin.weights.unload()
        return found.with_caution(f"measured again on the CPU, since {self.device} gave {gap:.2g}")

    def future_leak(self) -> Figure:
        """Runs the causality test, and returns the largest change before a split."""

        def measure(size: int) -> Figure:
            ids, exhaustive = self.cpu_ids[:, :-1], self.weights.settings.exhaustive
            trials = causality.plan_trials(len(ids), ids.shape[1], size, seed, exhaustive)
            trials += causality.token_trials(ids, self._ends_of_text(), seed)
            total = sum(len(trial.passes) for trial in trials)
            with self.passes.progress(self.slice, "causality", total, "pass") as progress:
                return causality.future_leak(self.model, ids, self.device, trials, progress.update)

        # The seed is the checkpoint's hash, so its author cannot know the splits in advance.
        source = self.weights.source
        seed = crc32((source if isinstance(source, str) else source.sha256).encode())
        self.require_assumptions()
        leak = self._once("causality", lambda: self.passes.retrying(self.slice, measure))
        return self._confirmed(leak, Subject.future_leak)

    def _ends_of_text(self) -> list[int | None]:
        """GPT-2's end-of-text token, and any that the model or its own tokenizer names."""
        ends = [END_OF_TEXT, getattr(self.model, "end_of_text", None)]
        with suppress(AuditError):  # Causality can be tested without a tokenizer.
            if self.tokenizer is not None:
                from cl33.text.tokenizer import separator

                ends.append(separator(self.tokenizer))
        return ends

    def require_causal(self) -> None:
        """Refuses a model that plainly sees later tokens, such as a masked LM."""
        self.passes.results.once(
            "causal", lambda: causality.require_causal(self.model, self.device, self.weights.name)
        )

    def probe_side_channel(self) -> Figure:
        """Returns how far the probe's logits move once the model has run on another text."""
        return self.route(decodes=True).gap(self._our_side_channel)

    def _our_side_channel(self) -> Figure:
        self.require_assumptions(of_probe=True)
        probe = self.weights.probe
        figure = self.passes.retrying(
            self.slice, lambda size: structure.probe_side_channel(probe, *self._first_pair(size))
        )
        if isinstance(probe.decoder, Probe):
            figure.cannot_fail = "we run the probe ourselves, on the record alone and with no state"
        return figure

    def switch_gap(self) -> Figure:
        """Returns the gap between our zeroing of Bs and the author's own ops-off."""
        self.weights.require_record()

        def ours() -> Figure:
            gap = self.weights.switch_gap(self.cpu_ids[:, :-1])
            self.require_assumptions()
            return gap

        return self.route().gap(ours)

    def require_assumptions(self, of_probe: bool = False) -> None:
        """Refuses a model whose output is random, stateful, or depends on the rest of the batch."""
        model, probe = self.model, self.weights.probe if of_probe else None
        what = f"{self.weights.name}{' with its probe' * of_probe}"

        def run(ids: Tensor) -> Logits:
            return (
                probe_logits(probe.decoder, probe.emit(ids)) if probe else model_logits(model, ids)
            )

        def check(size: int) -> None:
            length = min(CHECKED_POSITIONS, self.slice.ids.shape[1] - (not of_probe))
            require_assumptions(run, *self._first_pair(size, max(1, length)), what)

        self._once(f"assumptions of {what}", lambda: self.passes.retrying(self.slice, check))

    def _first_pair(self, size: int, length: int | None = None) -> tuple[Tensor, Tensor]:
        """Returns the slice's first batch, and a text that differs from it at every position."""
        rows = list(range(min(size, len(self.slice.ids))))
        other = structure.other_text(self.cpu_ids, rows, self.model.vocab_size).to(self.device)
        return self.batch(rows)[:, :length].contiguous(), other[:, :length].contiguous()

    def _once(self, name: str, make: Callable[[], T]) -> T:
        """Caches a result of this checkpoint on this slice."""
        return self.passes.results.once((name, self.slice), make)


def _joined(*cautions: str) -> str:
    return "; ".join(filter(None, cautions))
