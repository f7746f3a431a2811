"""The subject of a claim: one checkpoint on one device, looking at one slice."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from cl33.bundle.checkpoints import Checkpoint
from cl33.bundle.probe_scores import stored_top1
from cl33.bundle.settings import Settings
from cl33.bundle.slices import Slice
from cl33.bundle.tokenizer import VOCABULARY, count_bytes, tokenizer_of
from cl33.bundle.tree import File
from cl33.errors import AuditError, IntegrityError, Unsupported
from cl33.measure import structure
from cl33.measure.cuts import NATIVE, Edits
from cl33.measure.decoding import Decoding, Reader
from cl33.measure.figure import Figure, Sums
from cl33.measure.protocol import Decoder, OperatorModel
from cl33.measure.scoring import Score, Scorer
from cl33.record import INNER_CUTS, Record
from cl33.runtime.passes import DECODING, Passes
from cl33.runtime.weights import Weights

T = TypeVar("T")
MAX_ROW_LENGTH = 65_536


@dataclass(frozen=True)
class Subject:
    """It loads lazily and remembers every pass. Subjects made by `on` share that memory."""

    passes: Passes
    rows: Slice | None = None

    @classmethod
    def open(
        cls,
        source: File | str,
        probe: File | None = None,
        device: str = "cpu",
        settings: Settings | None = None,
    ) -> "Subject":
        return cls(Passes(Weights(source, probe, device, settings or Settings())))

    def on(self, rows: Slice) -> "Subject":
        return replace(self, rows=rows)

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
        """The slice's ids, once they are known to fit the model."""
        rows, model = self.slice, self.model
        if rows.ids.max() >= model.vocab_size:
            raise IntegrityError(
                f"{rows.name}: holds the id {rows.ids.max()}, beyond the vocabulary of"
                f" {model.vocab_size:,} in {self.weights.name}"
            )
        # A foreign model's context is only our reading of its config, so there the model decides.
        limit = MAX_ROW_LENGTH if self.weights.binding.context_is_a_guess else model.context
        if rows.ids.shape[1] > limit + 1:
            raise IntegrityError(
                f"{rows.name}: rows of {rows.ids.shape[1]:,} ids are too long for the context of"
                f" {model.context:,} in {self.weights.name}"
            )
        return torch.from_numpy(rows.ids)

    def batch(self, rows: list[int]) -> Tensor:
        """Some of the slice's rows, as the model takes them."""
        return self._once("ids", lambda: self.ids)[rows].to(self.device, torch.int64)

    def plan(self, *cuts: str) -> None:
        """The next pass over this slice will make these cuts too, on one run of the emitter."""
        self.passes.planned.setdefault(self.slice.name, set()).update(cuts)

    def score(self, cut: str = NATIVE) -> Score:
        """Next-token loss under a cut. Rows of T + 1 ids score T tokens each."""
        passes, rows = self.passes, self.slice
        if rows.ids.shape[1] < 2:
            raise IntegrityError(f"{rows.name}: rows of one id have no next token to score")
        if (rows, cut) not in passes.failures and passes.of(rows, cut).missing():
            self._score_pass({cut, *passes.planned.pop(rows.name, ())})
        if (rows, cut) in passes.failures:
            raise passes.failures[rows, cut]
        nats = passes.of(rows, cut).table()[:, 0]
        return Score(nats, np.full(len(nats), rows.ids.shape[1] - 1.0))

    def ratio(self, cut: str) -> Figure:
        """Perplexity under a cut over native perplexity, paired by row."""
        self.plan(NATIVE)
        return self.score(cut).perplexity / self.score().perplexity

    def _score_pass(self, cuts: set[str]) -> None:
        passes, rows = self.passes, self.slice
        scorer = Scorer(self.model, self.ids, self.device)
        missing = {cut: passes.of(rows, cut).missing() for cut in sorted(cuts)}

        def step(batch: list[int]) -> None:
            due = [cut for cut in missing if (rows, cut) not in passes.failures]
            due = [cut for cut in due if not missing[cut].isdisjoint(batch)]
            for cut, result in (scorer.nats(batch, due) if due else {}).items():
                if isinstance(result, Exception):
                    passes.failures[rows, cut] = result
                else:
                    passes.of(rows, cut).add(batch, result)

        label = ", ".join(missing) if len(missing) < 3 else f"{len(missing)} cuts"
        passes.run(rows, set().union(*missing.values()), label, step)
        for reason in dict.fromkeys(scorer.gave_way.values()):
            passes.notes[f"{self.weights.name}: whole passes were scored, as {reason}"] = None

    def decode(self, cut: str = NATIVE) -> Decoding:
        """The probe's reading of every position, from the record under a cut."""
        rows = self.slice
        if cut in INNER_CUTS:
            raise AuditError(f"{cut} is inside the readout, which the probe does not use")

        def measure(batch: list[int]) -> Sums:
            emit = self.weights.probe.emit
            edits = self._once("edits", lambda: Edits(lambda some: emit(self.batch(some)), count))
            edit, ids = edits.of(cut, batch), self.batch(batch)
            return self.read_back(edit(emit(ids)) if edit else emit(ids), ids)

        count = len(rows.ids)
        return Decoding(self.passes.table(rows, DECODING + cut, measure), rows.ids, rows.sources)

    def read_back(self, record: Record, ids: Tensor) -> Sums:
        """`decode_rows` with this subject's probe."""
        reader = self.weights.once("reader", lambda: Reader(self.probe))
        sums = reader(record, ids)
        if not reader.tiled:
            cause = "its tiled head differs from whole logits, so those were used"
            self.passes.notes[f"{self.weights.name}'s probe: {cause}"] = None
        return sums

    @property
    def tokenizer(self) -> Tokenizer | None:
        """A Hub model's own. None stands for GPT-2's, which operator models use."""
        name = self.weights.source
        return (
            self.weights.once("tokenizer", lambda: tokenizer_of(name))
            if isinstance(name, str)
            else None
        )

    def bits_per_byte(self) -> Figure:
        """Over the UTF-8 bytes of the scored tokens."""
        nats = self.score().nats
        try:
            if self.tokenizer is None and self.model.vocab_size < VOCABULARY:
                raise AuditError("the model's vocabulary is not GPT-2's")
            sizes = [count_bytes(row[1:].tolist(), self.tokenizer) for row in self.slice.ids]
        except AuditError as error:
            raise Unsupported(str(error)) from error
        return Figure.pooled(nats / np.log(2), np.array(sizes), "bits")

    def unseen_by_probe(self) -> NDArray[np.bool_]:
        """(rows, time): where the slice has a token that the probe was never trained on."""
        seen = self.weights.probe_checkpoint.metadata.get("seen_tokens")
        if not isinstance(seen, Tensor):
            raise Unsupported("the probe's file does not say which tokens it was trained on")
        return ~seen[self.ids].numpy()

    def stored_top1(self, source: str) -> float:
        return stored_top1(self.weights.probe_checkpoint, source)

    def bypass(self) -> Figure:
        """The swap test's largest change in a logit."""
        return self._structure(structure.bypass)

    def future_leak(self) -> Figure:
        return self._structure(structure.future_leak)

    def probe_side_channel(self) -> Figure:
        return structure.probe_side_channel(self.model, self.probe, self.ids, self.device)

    def switch_gap(self) -> Figure:
        """How far the model's own ops-off switch is from zeroing Bs."""
        if (switch := self.weights.binding.switch) is None:
            raise Unsupported("the model has no ops-off switch of its own")
        return structure.switch_gap(self.model, switch.logits, self.ids[:, :-1], self.device)

    def untrained(self) -> AbstractContextManager[None]:
        return self.weights.untrained()

    def _structure(self, test: Callable[[OperatorModel, Tensor, torch.device], Figure]) -> Figure:
        return self._once(test.__name__, lambda: test(self.model, self.ids[:, :-1], self.device))

    def _once(self, name: str, make: Callable[[], T]) -> T:
        """For this checkpoint and this slice."""
        return self.weights.once(f"{name} {self.slice.sha256} {self.slice.ids.shape}", make)
