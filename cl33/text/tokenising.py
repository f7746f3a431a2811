"""Tokenises a long text in overlapping chunks, with the same ids as a single call gives.

The library needs some 180 bytes of memory for each byte that it is given at once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

PIECE_CHARACTERS = 1 << 15
OVERLAP_CHARACTERS = 1 << 10

# (tokens, 3): each token's id, and the character of the text at which it starts and ends.
Table = NDArray[np.int32]


class Tokens(NamedTuple):
    ids: NDArray[np.int32]  # (n,)
    # (n + 1,): how many characters lie wholly before each token, and then the length of the text.
    positions: NDArray[np.int32]


def tokenise(text: str, tokenizer: Tokenizer) -> Tokens:
    """Adds no special token."""
    with _exact_offsets(tokenizer):
        ids, starts, ends = np.concatenate(list(_pieces(text, tokenizer))).T
    positions = np.minimum(np.append(starts, len(text)), np.append(0, ends)).astype(np.int32)
    positions[-1] = len(text)
    return Tokens(ids.copy(), positions)


@contextmanager
def _exact_offsets(tokenizer: Tokenizer) -> Iterator[None]:
    """Disables the post-processor, because it may trim the spaces off each token's offsets."""
    processor, tokenizer.post_processor = tokenizer.post_processor, None
    try:
        yield
    finally:
        tokenizer.post_processor = processor


def _pieces(text: str, tokenizer: Tokenizer) -> Iterator[Table]:
    """Tokens near the edges of a piece may be wrong, so each piece overlaps the one before.

    Two pieces are joined where they agree on the middle of their overlap. Where they do not, the
    first is made twice as long, which in the worst case ends with the whole text in one piece.
    """

    def encode(start: int, end: int) -> tuple[Table, NDArray[np.bool_]]:
        found = tokenizer.encode(text[start:end], add_special_tokens=False)
        offsets = np.array(found.offsets, np.int32).reshape(-1, 2) + start
        starts_a_word = np.diff(np.array(found.word_ids, np.int32), prepend=-1) != 0
        return np.column_stack([np.array(found.ids, np.int32), offsets]), starts_a_word

    start, end, done = 0, PIECE_CHARACTERS, 0  # Tokens that start before `done` were yielded.
    piece, starts_a_word = encode(start, end)
    while end < len(text):
        restart = _restart(piece, starts_a_word, end - OVERLAP_CHARACTERS)
        following = encode(restart, restart + PIECE_CHARACTERS)
        low, high = end - OVERLAP_CHARACTERS * 3 // 4, end - OVERLAP_CHARACTERS // 4
        middle = _starting_in(piece, low, high)
        if len(middle) and np.array_equal(middle, _starting_in(following[0], low, high)):
            yield _starting_in(piece, done, low)
            start, end, done = restart, restart + PIECE_CHARACTERS, low
            piece, starts_a_word = following
        else:
            end += end - start
            piece, starts_a_word = encode(start, end)
    yield _starting_in(piece, done, len(text) + 1)


def _restart(piece: Table, starts_a_word: NDArray[np.bool_], latest: int) -> int:
    """Picks where the next piece starts: at a word if one is near, and otherwise at a token.

    In a long run of one character, pieces that start mid-token would never agree.
    """
    starts = piece[:, 1]
    near = (latest - OVERLAP_CHARACTERS < starts) & (starts <= latest)
    for candidates in (starts[near & starts_a_word], starts[near]):
        if len(candidates):
            return int(candidates[-1])
    return latest


def _starting_in(piece: Table, low: int, high: int) -> Table:
    return piece[(low <= piece[:, 1]) & (piece[:, 1] < high)]
