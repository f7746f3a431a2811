"""Bits per byte of two models on the same text, each with its own tokenizer."""

from itertools import groupby

import numpy as np
import torch
from tokenizers import Tokenizer

from cl33.errors import AuditError, Unsupported
from cl33.measure.figure import Figure, Sums
from cl33.measure.protocol import model_logits
from cl33.measure.scoring import Score
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import tokenizer_for
from cl33.text.byte_counts import whole_characters
from cl33.text.tokenizer import digest, encode, separator, start_token


def bits_per_byte(model: Subject, subject: Subject) -> Figure:
    """Scores the text of `subject`'s slice with `model`. Two models' figures pair up by row."""
    spelling, tokenizer = tokenizer_for(subject.passes), tokenizer_for(model.passes, assume=True)
    model.require_causal()
    end = getattr(model.model, "end_of_text", None)
    starts = (start_token(tokenizer), end, separator(tokenizer))
    if (start := next((token for token in starts if token is not None), None)) is None:
        raise Unsupported(f"{model.weights.name}: names no end-of-text token")

    def measure(row: int) -> list[float]:
        texts = _documents(subject.slice.ids[row].tolist(), spelling)
        documents = encode(texts, tokenizer)
        nats = sum(_nats(model, [start, *ids]) for ids in documents)
        return [nats, sum(map(len, documents)), len("".join(texts).encode())]

    def measure_batch(batch: list[int]) -> Sums:
        return np.array(list(map(measure, batch)), np.float64)

    # --resume keeps the sums under this name, so it includes both tokenizers.
    work = f"as text {digest(spelling)[:8]} {digest(tokenizer)[:8]}"
    nats, tokens, sizes = model.passes.table(subject.slice, work, measure_batch).T
    return Score(nats, tokens).bits_per_byte(sizes)


def _documents(row: list[int], tokenizer: Tokenizer) -> list[str]:
    """Returns the texts between a row's special tokens, less any character that its ends cut."""
    special = {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}

    def is_text(token: int) -> bool:
        return token not in special and tokenizer.id_to_token(token) is not None

    parts = (list(ids) for kept, ids in groupby(row, is_text) if kept)
    return list(filter(None, (whole_characters(ids, tokenizer) for ids in parts)))


def _nats(subject: Subject, ids: list[int]) -> float:
    """Scores each id but the first exactly once, in lm-evaluation-harness's rolling windows.

    The windows do not overlap, except that the last one reaches back to fill the context.
    """
    model, nats = subject.model, 0.0
    if max(ids) >= model.vocab_size:
        name = subject.weights.name
        raise AuditError(f"{name}: its tokenizer gives {max(ids)}, beyond its vocabulary")
    for first in range(1, len(ids), model.context):
        end = min(first + model.context, len(ids))
        window = torch.tensor([ids[:end][-model.context - 1 :]], device=subject.device)
        losses = model_logits(model, window[:, :-1]).losses(window[:, 1:])
        nats += float(losses[0, first - end :].sum())
    return nats
