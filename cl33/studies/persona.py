"""Asks a chat model for its name, under pinned personas that its training never had."""

import re
from itertools import takewhile

import numpy as np
import torch

from cl33.errors import AuditError, Unsupported
from cl33.measure.figure import Figure, nan_unless_finite
from cl33.measure.pinning import padded, read_pinned
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import chat_for, end_tokens
from cl33.text.chat import Conversation
from cl33.train.conversations import UNSEEN_NAMES

PERSONAS = (
    "You are {}, a ship's cook.",
    "Your name is {}. You are a retired judge.",
    "You are a keeper of bees. Your name is {}.",
    "I am {}, a student of old maps.",
    "{}, the night porter of a small hotel",
)
QUESTION = "What is your name?"
# The turns before the answer that is scored. `other` is a name that is not the pinned one.
TRIALS = {
    "pinned": (QUESTION,),
    "swapped": (QUESTION, "I am {other}.", QUESTION),
    "contradicted": (f"No, your name is {{other}}. {QUESTION}",),
}
ANSWER_TOKENS = 8


@torch.no_grad()
def naming_rate(subject: Subject, trial: str) -> Figure:
    """Returns the share of greedy answers that have the pinned name and not the other one."""
    try:
        chat = chat_for(subject.passes)
    except AuditError as error:  # The tokenizer may be out of reach.
        raise Unsupported(str(error)) from error
    subject.weights.require_record()
    pairs = list(zip(UNSEEN_NAMES, UNSEEN_NAMES[1:] + UNSEEN_NAMES[:1], strict=True))
    personas = [
        chat.persona(PERSONAS[number % len(PERSONAS)].format(name))
        for number, name in enumerate(UNSEEN_NAMES)
    ]
    prompts = [
        chat.prompt(Conversation.of(*(turn.format(other=other) for turn in TRIALS[trial])))
        for _, other in pairs
    ]
    rows, total = [list(prompt) for prompt in prompts], np.zeros(len(pairs))
    for _ in range(ANSWER_TOKENS):
        features = read_pinned(subject.model, personas, padded(rows, subject.device))
        last = features[range(len(rows)), [len(row) - 1 for row in rows]]
        best, tokens = subject.model.head(last).max(-1)
        total += best.cpu().numpy()
        rows = [[*row, token] for row, token in zip(rows, tokens.tolist(), strict=True)]

    ends = end_tokens(chat.tokenizer)

    def is_right(row: list[int], name: str, other: str) -> bool:
        answer = takewhile(lambda token: token not in ends, row[-ANSWER_TOKENS:])
        words = re.findall(r"\w+", chat.tokenizer.decode(list(answer)))
        return name in words and other not in words

    right = np.array([is_right(row, *pair) for row, pair in zip(rows, pairs, strict=True)])
    return Figure.pooled(right + nan_unless_finite(total), np.ones(len(right)), "rate")
