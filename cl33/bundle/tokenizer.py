"""GPT-2's tokenizer, for whatever takes or shows text. The default audit never needs it."""

from functools import cache
from typing import Any

from cl33.errors import AuditError, first_line

TOKENIZER = "openai-community/gpt2"
END_OF_TEXT = 50256
VOCABULARY = 50257


@cache
def load_tokenizer() -> Any:
    from transformers import AutoTokenizer

    try:
        # Users' text stays text: a typed "<|endoftext|>" is not the separator.
        return AutoTokenizer.from_pretrained(TOKENIZER, split_special_tokens=True)
    except OSError as error:
        raise AuditError(f"{TOKENIZER}: cannot get the tokenizer: {first_line(error)}") from error


def encode(texts: list[str]) -> list[list[int]]:
    ids: list[list[int]] = load_tokenizer()(texts, verbose=False)["input_ids"]
    return ids


def decode(ids: list[int]) -> str:
    """The chat checkpoint adds five tokens whose spelling we don't know: they show as <id>."""
    if any(token >= VOCABULARY for token in ids):
        return "".join(decode([token]) if token < VOCABULARY else f"<{token}>" for token in ids)
    return str(load_tokenizer().decode(ids, clean_up_tokenization_spaces=False))
