"""Any subject, ours or foreign, as a model of lm-evaluation-harness. See docs/experiments.md."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from cl33.bundle.tokenizer import END_OF_TEXT, encode, is_gpt2_sized, load_tokenizer
from cl33.errors import AuditError, Unsupported
from cl33.measure.backend import fastest_products
from cl33.measure.devices import use_true_fp32
from cl33.measure.figure import Figure, Sums
from cl33.measure.tiles import columns, scan_vocabulary
from cl33.runtime.subject import Subject

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.models import utils as generation
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise Unsupported('it needs lm-eval: in a clone of cl33, pip install ".[harness]"') from error

Pair = tuple[list[int], list[int]]  # a context and its continuation


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Every figure comes from the model's own `forward`.

    Rows are padded on the right. A scan has no mask, so padding on the left would move its state.
    """

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.subject, self.model, self._device = subject, subject.model, subject.device
        if subject.tokenizer is None and not is_gpt2_sized(self.model.vocab_size):
            raise Unsupported(f"{subject.weights.name}: the vocabulary is not GPT-2's")
        self.spelling = subject.tokenizer or load_tokenizer()
        self.max_length = self.model.context

    @property
    def eot_token_id(self) -> int:
        if self.subject.tokenizer is None:
            return END_OF_TEXT
        token = getattr(self.subject.weights.binding.module, "end_of_text", None)
        if token is None:
            raise Unsupported(f"{self.subject.weights.name}: names no end-of-text token")
        return int(token)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        return encode([string], self.spelling)[0]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        return [self.text_loglikelihood(request.args[0]) for request in requests]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        return [self._generate(*request.args) for request in requests]

    def text_loglikelihood(self, text: str) -> float:
        """Of every token once, the first after the end-of-text token."""
        ids = self.tok_encode(text)
        windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
        return sum(nats for nats, _ in self._score(list(map(make_disjoint_window, windows))))

    @torch.no_grad()
    def _score(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """([a, b], [c, d]) runs [a, b, c], and reads c and d off its last two positions."""
        if any(len(continuation) > self.max_length for _, continuation in pairs):
            raise AuditError(f"a continuation is longer than the context of {self.max_length:,}")
        rows = [torch.tensor([*one, *other][-self.max_length - 1 :]) for one, other in pairs]
        results = [(0.0, True)] * len(pairs)  # which an empty continuation keeps
        todo = sorted((i for i in range(len(pairs)) if pairs[i][1]), key=lambda i: -len(rows[i]))
        use_true_fp32()
        while todo:
            size = self.subject.weights.batch_rows(len(rows[todo[0]]))
            batch, todo = todo[:size], todo[size:]
            ids = pad_sequence([rows[i] for i in batch], batch_first=True).to(self._device)
            with fastest_products():
                logits = self.model.forward(ids[:, :-1])
            for place, index in enumerate(batch):
                end = len(rows[index]) - 1
                start = end - len(pairs[index][1])
                targets, scored = ids[place, start + 1 : end + 1], logits[place, start:end]
                losses = scan_vocabulary(columns, scored, targets, self.model.vocab_size).losses
                results[index] = -float(losses.sum()), bool((scored.argmax(1) == targets).all())
        return results

    @torch.no_grad()
    def _generate(self, context: str, options: dict[str, Any]) -> str:
        """A whole pass for each token: the protocol has no cache."""
        options = generation.normalize_gen_kwargs(options)
        room = self.max_length - options["max_gen_toks"]
        if options["do_sample"]:
            raise Unsupported("this task samples, and only greedy generation is supported")
        if room < 1:
            raise AuditError(f"max_gen_toks must be below the context of {self.max_length:,}")
        prompt = (self.tok_encode(context) or [self.prefix_token_id])[-room:]
        stops, tokens, text = [stop for stop in options["until"] if stop], list(prompt), ""
        use_true_fp32()
        for _ in range(options["max_gen_toks"]):
            logits = self.model.forward(torch.tensor([tokens], device=self._device))[0, -1]
            if not logits.isfinite().all():
                raise AuditError(f"{self.subject.weights.name}: its logits are not finite")
            tokens.append(int(logits.argmax()))
            text = self.spelling.decode(tokens[len(prompt) :])
            if tokens[-1] == self.eot_token_id or any(stop in text for stop in stops):
                break
        return str(generation.postprocess_generated_text(text, stops, None))


def documents(row: list[int]) -> list[str]:
    """A row of GPT-2 ids as text, parted at separators and added tokens, without cut characters."""
    parts = (list(ids) for is_text, ids in groupby(row, lambda i: i < END_OF_TEXT) if is_text)
    return list(filter(None, (load_tokenizer().decode(ids).strip("\ufffd") for ids in parts)))


def bits_per_byte(scorer: Subject, owner: Subject) -> Figure:
    """`scorer`'s, with its own tokenizer, on the text of `owner`'s slice. Two pair by row."""
    if not is_gpt2_sized(owner.model.vocab_size):
        raise Unsupported("the vocabulary is not GPT-2's, so the slice's text is unknown")
    model, rows = HarnessModel(scorer), owner.slice

    def measure(batch: list[int]) -> Sums:
        texts = [documents(rows.ids[row].tolist()) for row in batch]
        nats = [-sum(map(model.text_loglikelihood, some)) for some in texts]
        return np.array([nats, [len("".join(some).encode()) for some in texts]], np.float64).T

    nats, sizes = scorer.passes.table(rows, "as text", measure).T
    return Figure.pooled(nats / np.log(2), sizes, "bits")
