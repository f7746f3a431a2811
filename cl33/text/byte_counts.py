"""Counts the UTF-8 bytes of text that tokens stand for, which is the divisor of bits per byte."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cl33.text.tokenising import Tokens

# SentencePiece's byte fallback writes an unknown character as one such token for each byte.
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes each byte as one character. These stand for 0x80 to 0xBF, the
# bytes that continue a UTF-8 character.
_CONTINUING = re.compile("[\u0122-\u0143\xa1-\xac\xae-\xbf]*")


def bytes_between(
    text: str, tokens: Tokens, edges: Sequence[int], tokenizer: Tokenizer
) -> NDArray[np.int64]:
    """Counts the text's own bytes between consecutive `edges`, which are token indices.

    Normalisation and unknown tokens therefore do not change the count. If an edge splits a
    character, each side gets the bytes that its tokens hold.
    """
    byte_level = _is_byte_level(tokenizer)
    offsets, position, offset = [], 0, 0
    for edge in edges:
        offset += len(text[position : tokens.positions[edge]].encode())
        position = max(position, tokens.positions[edge])
        following = [tokenizer.id_to_token(one) or "" for one in tokens.ids[edge : edge + 3]]
        rest = _continuing_bytes(following, byte_level)
        width = len(text[position : position + 1].encode())
        offsets.append(offset + (width - rest if 0 < rest < width else 0))
    return np.diff(offsets)


def _continuing_bytes(spellings: list[str], byte_level: bool) -> int:
    """Counts the first bytes of these tokens that finish a character begun by an earlier one."""
    if byte_level:
        found = _CONTINUING.match("".join(spellings))
        return found.end() if found else 0
    bytes_ = (_FALLBACK_BYTE.fullmatch(spelling) for spelling in spellings)
    continues = [bool(byte and 0x80 <= int(byte[1], 16) < 0xC0) for byte in bytes_]
    return [*continues, False].index(False)


def bytes_spelt(rows: NDArray[np.int32], tokenizer: Tokenizer) -> NDArray[np.int64]:
    """Counts the bytes that each row of ids (rows, time) decodes to, if its text is unknown.

    Special tokens and ids outside the vocabulary count as zero bytes.
    """
    byte_level, added = _is_byte_level(tokenizer), tokenizer.get_added_tokens_decoder()

    def count(row: list[int]) -> int:
        literal = "".join(added[i].content for i in row if i in added and not added[i].special)
        spellings = [tokenizer.id_to_token(i) or "" for i in row if i not in added]
        if byte_level:
            return len(literal.encode()) + sum(map(len, spellings))
        # A lone byte would decode to U+FFFD, which has three, so a letter stands in for it. The
        # first letter keeps the decoder from stripping the space before the row's first word.
        pieces = ["x", *("x" if _FALLBACK_BYTE.fullmatch(one) else one for one in spellings if one)]
        text = tokenizer.decoder.decode(pieces) if tokenizer.decoder else " ".join(pieces)
        return len((literal + text).encode()) - 1

    return np.array([count(row.tolist()) for row in rows], np.int64)


def characters_spelt(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """Counts the characters that start in each token. A special token has none."""
    added, byte_level = tokenizer.get_added_tokens_decoder(), _is_byte_level(tokenizer)

    def count(token: int) -> int:
        spelling = tokenizer.id_to_token(token) or ""
        if token in added or not spelling:
            return 0 if not spelling or added[token].special else len(spelling)
        if byte_level:
            return len(_CONTINUING.sub("", spelling))
        if _FALLBACK_BYTE.fullmatch(spelling):
            return 1 - _continuing_bytes([spelling], byte_level)
        if tokenizer.decoder:
            return len(tokenizer.decoder.decode(["x", spelling])) - 1
        return len(spelling)

    return list(map(count, tokens))


def whole_characters(ids: list[int], tokenizer: Tokenizer) -> str:
    """Decodes ids, without a character that is cut at either end.

    The cut bytes go first, because a decoder turns a whole run of fallback bytes into U+FFFD if
    one of them is out of place.
    """
    if not _is_byte_level(tokenizer):
        spellings = [tokenizer.id_to_token(token) or "" for token in ids]
        first = _continuing_bytes(spellings[:3], byte_level=False)
        last = _continuing_bytes(spellings[:-4:-1], byte_level=False) + 1
        tail = [_FALLBACK_BYTE.fullmatch(spelling) for spelling in spellings[-last:]]
        ending = bytes(int(byte[1], 16) for byte in tail if byte)
        is_cut = all(tail) and not ending.decode(errors="ignore")
        ids = ids[first : -last if is_cut else None]
    return str(tokenizer.decode(ids).strip("\ufffd"))


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    """Searches the printed form, because either component may be nested in a Sequence."""
    return "ByteLevel(" in f"{tokenizer.pre_tokenizer}{tokenizer.decoder}"
