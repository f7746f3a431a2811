"""Loads tokenizers: GPT-2's, or a model's own. The default audit needs none.

GPT-2's is loaded by `tokenizers` itself, because `transformers` would import torch.
"""

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from cl33.bundle.download import explain, hub_file
from cl33.bundle.files import read_json, read_text
from cl33.bundle.hub_model import require_complete_files, split_revision
from cl33.bundle.inputs import reading
from cl33.bundle.release import TOKENIZER, VOCABULARY
from cl33.bundle.tree import TOKENIZER_CONFIG, TOKENIZER_FILE, verify_listed
from cl33.errors import AuditError, first_line
from cl33.text.tokenising import PIECE_CHARACTERS, tokenise

# Where no config names the end token, it is the first of these that is a special token.
SEPARATORS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# The hash of GPT-2's tokens, in the order of their ids and joined by line feeds.
GPT2_SHA256 = "e35a33a0b2250c932ffdafc4c3a3552aef0cc7af7a11e9ebfddf1d2a6517371f"


def is_gpt2(tokenizer: Tokenizer) -> bool:
    """Whether each of GPT-2's ids has GPT-2's spelling. Tokens may be added after them."""
    spellings = "\n".join(tokenizer.id_to_token(token) or "" for token in range(VOCABULARY))
    return hashlib.sha256(spellings.encode()).hexdigest() == GPT2_SHA256


def digest(tokenizer: Tokenizer) -> str:
    """Hashes the tokenizer's whole definition."""
    return hashlib.sha256(tokenizer.to_str().encode()).hexdigest()


@cache
def load_tokenizer() -> Tokenizer:
    """Loads GPT-2's, from the Hub's cache if it is there."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(TOKENIZER, TOKENIZER_FILE)
    path = Path(cached) if isinstance(cached, str) else hub_file(TOKENIZER, TOKENIZER_FILE)
    return read_tokenizer(path)


def read_tokenizer(path: Path) -> Tokenizer:
    """Reads a tokenizer.json, and the name of its end token from the config beside it."""
    text, config = read_text(path), path.with_name(TOKENIZER_CONFIG)
    end = read_json(config).get("eos_token") if config.is_file() else None
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises no narrower class.
        raise AuditError(f"{path}: not a tokenizer, or cut off: {first_line(error)}") from error
    return _for_plain_text(tokenizer, end.get("content") if isinstance(end, dict) else end)


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns the text of each file that `read_tokenizer` needs to give this tokenizer back."""
    end = getattr(tokenizer, "eos_token", None)
    config = {TOKENIZER_CONFIG: json.dumps({"eos_token": end})} if end else {}
    return {TOKENIZER_FILE: tokenizer.to_str()} | config


def pretrained_tokenizer(model: str) -> Any:
    """Loads the tokenizer of a folder or a Hub model as `transformers` does, from any layout."""
    from transformers import AutoTokenizer

    name, revision = split_revision(model)
    _verify(Path(name))
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        loaded = AutoTokenizer.from_pretrained(name, **options)
        size = loaded.backend_tokenizer.get_vocab_size(with_added_tokens=False)
    except Exception as error:  # Transformers passes on the errors of the Hub client.
        require_complete_files(model)
        raise AuditError(f"{model}: cannot load its tokenizer: {explain(error)}") from error
    if size <= len(loaded.all_special_ids) + 1:  # From no files, transformers makes an empty one.
        raise AuditError(f"{model}: has no tokenizer files")
    _stop_sampling(loaded.backend_tokenizer)
    return loaded


def as_pretrained(tokenizer: Tokenizer, chat_template: str | None = None) -> Any:
    """Returns a copy that has the interface of `transformers`, and its start and end tokens."""
    from transformers import PreTrainedTokenizerFast

    start, usual = start_token(tokenizer), map(tokenizer.token_to_id, SEPARATORS)
    end = next((token for token in (separator(tokenizer), *usual) if token is not None), None)
    ends = {"bos_token": start, "eos_token": end, "pad_token": end}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tokenizer.to_str()),
        chat_template=chat_template,
        model_input_names=["input_ids", "attention_mask"],
        **{name: tokenizer.id_to_token(one) for name, one in ends.items() if one is not None},
    )


def id_count(tokenizer: Tokenizer) -> int:
    """Returns the rows that an embedding needs. A vocabulary may leave some ids unused."""
    return 1 + max(tokenizer.get_vocab().values())


def tokenizer_of(model: str) -> Tokenizer:
    loaded = pretrained_tokenizer(model)
    return _for_plain_text(loaded.backend_tokenizer, loaded.eos_token)


def named_tokenizer(name: str) -> Tokenizer:
    """Loads a tokenizer.json, the tokenizer in a folder, or that of a model on the Hub."""
    for path in (Path(name), Path(name, TOKENIZER_FILE)):
        if path.is_file():
            _verify(path.parent)
            return read_tokenizer(path)
    if name.endswith(".json"):
        raise AuditError(f"{name}: no such file")
    return tokenizer_of(name)


def _verify(folder: Path) -> None:
    reading(*folder.glob("*.json"), *folder.glob("*.txt"), *folder.glob("*.model"), folder)
    verify_listed(
        folder, lambda name: "/" not in name and name.endswith((".json", ".txt", ".model"))
    )


def with_tokens(tokenizer: Tokenizer, tokens: Sequence[str], special: bool = False) -> Tokenizer:
    """Returns a copy in which each of these tokens that is new has the next free id."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    (copy.add_special_tokens if special else copy.add_tokens)(list(tokens))
    return _for_plain_text(copy, getattr(tokenizer, "eos_token", None))


def separator(tokenizer: Tokenizer) -> int | None:
    """Returns the id that ends a document, if the tokenizer has one."""
    special = {one.content for one in tokenizer.get_added_tokens_decoder().values() if one.special}
    names = [getattr(tokenizer, "eos_token", None), *(one for one in SEPARATORS if one in special)]
    found = (tokenizer.token_to_id(name) for name in names if isinstance(name, str))
    return next((token for token in found if token is not None), None)


def name_separator(tokenizer: Tokenizer, token: str | None) -> None:
    """`tokenizers` has no field for the end token, so we add one."""
    vars(tokenizer)["eos_token"] = token


def _for_plain_text(tokenizer: Tokenizer, eos_token: str | None) -> Tokenizer:
    """Turns off truncation, padding and the parsing of special tokens, such as a typed "</s>"."""
    tokenizer.encode_special_tokens = True
    name_separator(tokenizer, eos_token)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    _stop_sampling(tokenizer)
    return tokenizer


def _stop_sampling(tokenizer: Tokenizer) -> None:
    """Turns off BPE dropout and Unigram sampling, which give other ids on every call."""
    for setting in ("dropout", "alpha"):
        if getattr(tokenizer.model, setting, None):
            setattr(tokenizer.model, setting, None)


def start_token(tokenizer: Tokenizer) -> int | None:
    """Returns the token that this tokenizer puts before every text, such as Llama's <s>."""
    found = tokenizer.encode("a")
    count = [*found.special_tokens_mask, 0].index(0)
    if count > 1:
        raise AuditError(f"the tokenizer starts each text with {count} tokens; we score after one")
    return int(found.ids[0]) if count else None


def encode(texts: list[str], tokenizer: Tokenizer | None = None) -> list[list[int]]:
    """Adds no special token. Short texts share one call, which uses every core."""
    tokenizer = tokenizer or load_tokenizer()
    short = [text if len(text) <= PIECE_CHARACTERS else "" for text in texts]
    encodings = tokenizer.encode_batch_fast(short, add_special_tokens=False)
    return [
        encoding.ids if len(text) <= PIECE_CHARACTERS else tokenise(text, tokenizer).ids.tolist()
        for text, encoding in zip(texts, encodings, strict=True)
    ]


def spell(token: int, tokenizer: Tokenizer | None = None) -> str:
    """Decodes one token. An id that the tokenizer lacks shows as <id>."""
    if tokenizer is None and 0 <= token < VOCABULARY:
        tokenizer = load_tokenizer()
    if tokenizer is None or tokenizer.id_to_token(token) is None:
        return f"<{token}>"
    return str(tokenizer.decode([token], skip_special_tokens=False))


def decode_in_text(tokens: list[int], tokenizer: Tokenizer) -> str:
    """Decodes after a word, to keep the space that some decoders strip from the start of a text."""
    word = tokenizer.encode("a", add_special_tokens=False).ids
    text = tokenizer.decode(word + tokens, skip_special_tokens=False)
    return str(text.removeprefix(tokenizer.decode(word, skip_special_tokens=False)))


def spell_in_text(token: int, tokenizer: Tokenizer) -> str:
    return decode_in_text([token], tokenizer) or spell(token, tokenizer)
