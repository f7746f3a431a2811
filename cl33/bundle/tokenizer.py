"""GPT-2's tokenizer, for whatever takes or shows text. The default audit never needs it.

It is loaded by `tokenizers` itself, because `transformers` would import torch to render a report.
"""

from functools import cache

from tokenizers import Tokenizer

from cl33.bundle.download import explain, hub_file
from cl33.bundle.peer import split_revision
from cl33.errors import AuditError

TOKENIZER = "openai-community/gpt2"
END_OF_TEXT = 50256
VOCABULARY = 50257
MAX_PADDED_VOCABULARY = 50432


def is_gpt2_sized(vocab_size: int) -> bool:
    """A checkpoint names no tokenizer. GPT-2's may come with a few added tokens, or padding."""
    return VOCABULARY <= vocab_size <= MAX_PADDED_VOCABULARY


@cache
def load_tokenizer() -> Tokenizer:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(TOKENIZER, "tokenizer.json")
    path = cached if isinstance(cached, str) else hub_file(TOKENIZER, "tokenizer.json")
    return _as_plain_text(Tokenizer.from_file(str(path)))


def tokenizer_of(model: str) -> Tokenizer:
    """A Hub model's own, in whatever files it ships."""
    from transformers import AutoTokenizer

    name, revision = split_revision(model)
    try:
        loaded = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        found = loaded.backend_tokenizer
    except Exception as error:  # transformers passes on those of the Hub client
        raise AuditError(f"{model}: cannot load its tokenizer: {explain(error)}") from error
    if found.get_vocab_size(with_added_tokens=False) < 2:  # what transformers makes of no files
        raise AuditError(f"{model}: has no tokenizer files")
    return _as_plain_text(found)


def _as_plain_text(tokenizer: Tokenizer) -> Tokenizer:
    """Users' text stays text: a typed "<|endoftext|>" is not the separator."""
    tokenizer.encode_special_tokens = True
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(texts: list[str], tokenizer: Tokenizer | None = None) -> list[list[int]]:
    encodings = (tokenizer or load_tokenizer()).encode_batch(texts, add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def spell(token: int) -> str:
    """The chat checkpoint adds five tokens whose spelling we don't know: they show as <id>."""
    if not 0 <= token < VOCABULARY:
        return f"<{token}>"
    return str(load_tokenizer().decode([token], skip_special_tokens=False))


def count_bytes(ids: list[int], tokenizer: Tokenizer | None = None) -> int:
    """The UTF-8 length of the text that these tokens stand for."""
    tokenizer = tokenizer or load_tokenizer()
    if type(tokenizer.decoder).__name__ == "ByteLevel":  # exact even where a character is split
        return sum(len(tokenizer.id_to_token(token) or "") for token in ids)
    return len(tokenizer.decode(ids, skip_special_tokens=False).encode())
