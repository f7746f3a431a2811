"""Finds out which tokenizer a model uses. The vocabulary size alone never identifies one.

Many tokenizers have about as many tokens as GPT-2's, so something has to name the tokenizer: a
Hub model's own files, a tokenizer.json beside a checkpoint, or the checkpoint's origin.
"""

from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cl33.bundle.checkpoints import ARCHITECTURE, TEMPLATE_KEY
from cl33.bundle.files import read_json, read_text
from cl33.bundle.ledger import published_release
from cl33.bundle.release import TOKENIZER, VOCABULARY, is_gpt2_sized
from cl33.bundle.slices import Slice
from cl33.bundle.tree import CHAT_TEMPLATE, TOKENIZER_CONFIG, TOKENIZER_FILE, File
from cl33.errors import AuditError, Unsupported
from cl33.memo import LazyModule
from cl33.models.weights import Weights
from cl33.runtime.passes import Passes

if TYPE_CHECKING:
    from cl33.text import byte_counts as _byte_counts
    from cl33.text import chat as _chat
    from cl33.text import tokenizer as _tokenizers
else:  # An audit of a model that ships no tokenizer never needs these.
    _byte_counts, _chat, _tokenizers = (
        LazyModule(f"cl33.text.{name}") for name in ("byte_counts", "chat", "tokenizer")
    )

CURE = f"put its {TOKENIZER_FILE} beside it, as cl33 freeze --tokenizer does"
# A checkpoint may name its tokenizer under one of these keys, in its config or next to it.
NAMING_KEYS = ("tokenizer", "tokenizer_name")


def own_tokenizer(weights: Weights) -> Tokenizer | None:
    """Returns the tokenizer that comes with the model's files, if one does."""
    return weights.once("tokenizer", lambda: _load(weights))


def _load(weights: Weights) -> Tokenizer | None:
    source = weights.source
    tokenizer = _tokenizers.tokenizer_of(source) if isinstance(source, str) else _beside(source)
    if tokenizer is not None and not getattr(tokenizer, "eos_token", None):
        if isinstance(source, str):  # The model's config may still name its end token.
            end = getattr(weights.binding.model, "end_of_text", None)
        else:
            end = (weights.checkpoint.metadata | weights.checkpoint.config).get("eos_token_id")
        if isinstance(end, int) and 0 <= end < _tokenizers.id_count(tokenizer):
            _tokenizers.name_separator(tokenizer, tokenizer.id_to_token(end))
    return tokenizer and _with_chat_tokens(tokenizer, weights)


def chat_template(weights: Weights) -> str | None:
    """Returns the template beside a checkpoint, where `transformers` keeps it, or else its own."""
    if isinstance(source := weights.source, str):
        return None
    if path := _file_beside(source, CHAT_TEMPLATE):
        return read_text(path)
    config = _file_beside(source, TOKENIZER_CONFIG)
    template = (config and read_json(config).get(TEMPLATE_KEY)) or _stored_template(weights)
    return _chat.upgraded_template(template) if isinstance(template, str) else None


def _stored_template(weights: Weights) -> str | None:
    """Returns the template of a checkpoint that `cl33 train` tuned on conversations."""
    if isinstance(weights.source, str) or ARCHITECTURE not in weights.checkpoint.config:
        return None
    template = weights.checkpoint.metadata.get(TEMPLATE_KEY)
    return template if isinstance(template, str) else None


def _with_chat_tokens(tokenizer: Tokenizer, weights: Weights) -> Tokenizer:
    if not _stored_template(weights):
        return tokenizer
    return _tokenizers.with_tokens(tokenizer, _chat.CHAT_TOKENS, special=True)


def _file_beside(checkpoint: File, name: str) -> Path | None:
    tree, file = checkpoint.tree, checkpoint.sibling(name)
    exists = file.name in tree.hashes or (tree.folder and (tree.folder / file.name).is_file())
    return file.verified() if exists else None


def _beside(checkpoint: File) -> Tokenizer | None:
    found = (_file_beside(checkpoint, name) for name in (TOKENIZER_FILE, TOKENIZER_CONFIG))
    paths = list(filter(None, found))
    if paths and paths[0].name == TOKENIZER_FILE:
        return _tokenizers.read_tokenizer(paths[0])
    # `transformers` reads the older layouts, such as vocab.json with merges.txt.
    return _tokenizers.tokenizer_of(str(paths[0].parent)) if paths else None


def _named_tokenizer(weights: Weights) -> str | None:
    checkpoint = weights.checkpoint
    fields = checkpoint.metadata | checkpoint.config
    for key in NAMING_KEYS:
        if isinstance(name := fields.get(key), str):
            return TOKENIZER if name in ("gpt2", TOKENIZER) else name
    # Only `cl33 train` records its training tokens, and the release's card names GPT-2's.
    trained_here = ARCHITECTURE in checkpoint.config and "tokens" in checkpoint.metadata
    released = PurePosixPath(checkpoint.name).name in published_release().files
    return TOKENIZER if trained_here or released else None


def require_gpt2(passes: Passes, assume: bool = False) -> None:
    """Raises `Unsupported` unless the model's ids are GPT-2's. It downloads no tokenizer.

    With `assume`, a checkpoint that names no tokenizer passes if GPT-2's fits, and a note says so.
    """
    weights = passes.weights
    if (own := own_tokenizer(weights)) is not None:
        if not weights.once("has GPT-2's tokens", lambda: _tokenizers.is_gpt2(own)):
            raise Unsupported(f"{weights.name}: the vocabulary is not GPT-2's")
        return
    named, size = _named_tokenizer(weights), weights.binding.model.vocab_size
    fits = size >= VOCABULARY if named else is_gpt2_sized(size)
    if not fits or named not in (TOKENIZER, None):
        what = f"{size:,} tokens" + (f" of {named}" if named not in (TOKENIZER, None) else "")
        raise Unsupported(f"{weights.name}: the vocabulary is not GPT-2's ({what}); {CURE}")
    if not named and not assume:
        raise Unsupported(f"{weights.name}: nothing names its tokenizer; {CURE}")
    if not named:
        note = f"{weights.name}: nothing names its tokenizer, so GPT-2's is assumed; if not, {CURE}"
        passes.notes[note] = None


def tokenizer_for(passes: Passes, assume: bool = False) -> Tokenizer:
    """Returns the model's tokenizer, or raises `Unsupported`. `assume` is as in `require_gpt2`."""
    if (own := own_tokenizer(passes.weights)) is not None:
        return own
    require_gpt2(passes, assume)
    weights = passes.weights
    return weights.once(
        "GPT-2's tokenizer", lambda: _with_chat_tokens(_tokenizers.load_tokenizer(), weights)
    )


def pretrained_for(passes: Passes, assume: bool = False) -> Any:
    """Returns the model's tokenizer as `transformers` has it, with any chat template."""
    if isinstance(source := passes.weights.source, str):
        return _tokenizers.pretrained_tokenizer(source)
    return _tokenizers.as_pretrained(tokenizer_for(passes, assume), chat_template(passes.weights))


def end_tokens(tokenizer: Any, model: object = None) -> list[int]:
    """Returns the ids that end a text or a turn. `tokenizer` is one of `transformers`."""
    ends = [getattr(model, "end_of_text", None), tokenizer.eos_token_id]
    if tokenizer.chat_template:
        ends.append(tokenizer.get_added_vocab().get(_chat.END_OF_TURN))
    return [token for token in dict.fromkeys(ends) if token is not None]


def chat_for(passes: Passes) -> "_chat.Chat":
    """Returns the model's chat format, or raises `Unsupported`."""
    weights = passes.weights
    if isinstance(weights.source, str) or chat_template(weights):
        chat = weights.once("chat", lambda: _chat.Chat(pretrained_for(passes)))
        if chat.tokenizer.chat_template:
            return chat
    raise Unsupported(f"{weights.name}: has no chat template that cl33 can use")


def scored_bytes(passes: Passes, rows: Slice) -> NDArray[np.int64]:
    """Returns the bytes of text in each row after its first id, or raises `Unsupported`."""
    try:
        sizes = rows.text_bytes
        sizes = (
            _byte_counts.bytes_spelt(rows.ids[:, 1:], tokenizer_for(passes))
            if sizes is None
            else sizes
        )
    except AuditError as error:
        raise Unsupported(str(error)) from error
    if not sizes.sum():
        raise Unsupported(f"{rows.name}: its scored tokens stand for no text")
    return sizes
