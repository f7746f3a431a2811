"""Tokenises the sources, splits each by document, and draws training rows."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from cl33.bundle.slices import Ids
from cl33.errors import AuditError
from cl33.text.chat import Chat, Encoded
from cl33.text.documents import read_conversations
from cl33.text.slice_making import document_ids
from cl33.text.tokenizer import SEPARATORS, id_count, named_tokenizer, separator
from cl33.train.recipe import LMRecipe, Recipe
from cl33.train.sources import documents

HELD_OUT_SHARE = 0.10
TUNING_SHARE = 0.02

AnyRecipe = TypeVar("AnyRecipe", bound=LMRecipe)


@dataclass(frozen=True)
class Split:
    """One source's tokens, in the order of its documents: training, validation and test."""

    train: Ids
    tuning: Ids
    held_out: Ids


def split_documents(name: str, texts: list[Ids]) -> Split:
    """Holds out the shortest tail of documents that has 10 % of the tokens."""
    if len(texts) < 3:
        raise AuditError(f"source {name}: needs at least 3 distinct documents, has {len(texts)}")
    tail_tokens = np.cumsum([len(text) for text in reversed(texts)])

    def start_of_tail(tokens: float) -> int:
        return len(texts) - 1 - int(np.searchsorted(tail_tokens, tokens))

    held_out = start_of_tail(HELD_OUT_SHARE * tail_tokens[-1])
    tuning = start_of_tail(sum(map(len, texts[held_out:])) + TUNING_SHARE * tail_tokens[-1])
    if tuning < 1:
        raise AuditError(f"source {name}: its last documents leave none to train on; split them")
    parts = texts[:tuning], texts[tuning:held_out], texts[held_out:]
    return Split(*(np.concatenate(part) for part in parts))


def training_tokenizer(name: str) -> Tokenizer:
    """Loads a user's tokenizer, adds an end token if it has none, and removes a start token."""
    tokenizer = named_tokenizer(name)
    if separator(tokenizer) is None:
        tokenizer.add_special_tokens([SEPARATORS[0]])
    if tokenizer.num_special_tokens_to_add(is_pair=False):
        tokenizer.post_processor = None
    return tokenizer


def recipe_tokenizer(recipe: LMRecipe, recipe_folder: Path) -> Tokenizer | None:
    if not (name := recipe.tokenizer):
        return None
    local = recipe_folder / name
    return training_tokenizer(str(local) if local.exists() else name)


class Corpus:
    """`tokenizer` is the recipe's own, or None for GPT-2's.

    `chats` has the training conversations of each source that has any. Their ids are in `splits`
    and `train` too, for the slices and the probe, but not in `text`.
    """

    def __init__(
        self,
        splits: dict[str, Split],
        tokenizer: Tokenizer | None = None,
        chats: dict[str, list[Encoded]] | None = None,
    ) -> None:
        self.splits, self.tokenizer, chats = splits, tokenizer, chats or {}
        self.conversations = [one for some in chats.values() for one in some]
        self.text_splits = [split for name, split in splits.items() if name not in chats]
        self.text = self.train = np.concatenate([split.train for split in splits.values()])
        if chats:
            self.text = np.concatenate([self.train[:0], *(one.train for one in self.text_splits)])

    @classmethod
    def build(
        cls,
        recipe: LMRecipe,
        recipe_folder: Path,
        packages: Path,
        tokenizer: Tokenizer | None = None,
    ) -> "Corpus":
        """A `tokenizer` replaces the one that the recipe names."""
        splits, chats, tokenizer = {}, {}, tokenizer or recipe_tokenizer(recipe, recipe_folder)
        seen: set[str] = set()  # A repeated document could be both trained on and held out.
        for source in recipe.sources:
            name, may_chat = source.name, isinstance(recipe, Recipe) and not source.text_column
            file = recipe_folder / source.file if source.file and may_chat else None
            conversations = {repr(one): one for one in read_conversations(file)} if file else {}
            found = conversations or dict.fromkeys(documents(source, recipe_folder, packages))
            texts = [text for text in found if text not in seen]
            seen.update(texts)
            if not conversations:
                splits[name] = split_documents(name, document_ids(texts, tokenizer))
                continue
            encoded = Chat.of(tokenizer).encode([conversations[text] for text in texts])
            splits[name] = split_documents(name, [np.array(one.ids, np.int32) for one in encoded])
            ends = np.cumsum([len(one.ids) for one in encoded])
            chats[name] = encoded[: (ends <= len(splits[name].train)).sum()]
        return cls(splits, tokenizer, chats)

    @cached_property
    def chat(self) -> Chat:
        return Chat.of(self.tokenizer)

    @property
    def vocab_size(self) -> int:
        """The size of the recipe's own tokenizer, or 0 if it has none."""
        return 0 if self.tokenizer is None else id_count(self.tokenizer)

    def fitted(self, recipe: AnyRecipe) -> AnyRecipe:
        """Gives the model this tokenizer's vocabulary, unless the recipe asks for a larger one."""
        if self.tokenizer is None:
            return recipe
        size, model = self.vocab_size, recipe.model
        if "vocab_size" in model.model_fields_set and model.vocab_size < size:
            raise AuditError(f"model.vocab_size must hold the tokenizer's {size:,} tokens")
        size = model.vocab_size if "vocab_size" in model.model_fields_set else size
        return recipe.model_copy(update={"model": model.model_copy(update={"vocab_size": size})})

    def digest(self) -> str:
        return hashlib.sha256(self.train.tobytes()).hexdigest()

    def token_counts(self, vocab_size: int) -> Tensor:
        return torch.from_numpy(np.bincount(self.text, minlength=vocab_size))


def shuffled_rows(stream: Ids, first: int, count: int, length: int, seed: int) -> Tensor:
    """Returns rows `first` to `first + count` of an endless sequence that each epoch shuffles."""
    windows = len(stream) // length - 1  # One is spare, so each epoch can shift them.
    if windows < 1:
        raise AuditError(f"the sources have too little training text for rows of {length} ids")
    epochs, places = np.divmod(np.arange(first, first + count), windows)
    starts = np.empty(count, dtype=np.int64)
    for epoch in np.unique(epochs):
        random = np.random.default_rng([seed, length, epoch])
        order = random.integers(length) + length * random.permutation(windows)
        starts[epochs == epoch] = order[places[epochs == epoch]]
    return torch.from_numpy(stream[starts[:, None] + np.arange(length)].astype(np.int64))
