"""Tokenising in pieces, and counting a text's own bytes."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cl33.bundle.release import END_OF_TEXT
from cl33.text import tokenising
from cl33.text.byte_counts import bytes_between, bytes_spelt, whole_characters
from cl33.text.tokenising import tokenise
from cl33.text.tokenizer import encode, is_gpt2
from cl33.text.windows import text_slice
from tests.families import FAMILIES, PROSE, tokenizer_of

PARTS = [
    *PROSE.split(),
    " ",
    " ",
    "\n",
    "'s",
    "ሰላም",
    "🙂",
    "e\u0301",
    "ﬁ",
    "<s>",
    "7" * 70,
    " " * 90,
]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=150).map("".join)
FOREIGN = "ሰላም ለዓለም 🙂 é the work"


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_give_the_ids_of_the_whole(family, monkeypatch):
    monkeypatch.setattr(tokenising, "PIECE_CHARACTERS", 200)
    monkeypatch.setattr(tokenising, "OVERLAP_CHARACTERS", 64)
    tokenizer = tokenizer_of(family)
    before = tokenizer.to_str()

    @given(TEXTS)
    def check(text):
        tokens = tokenise(text := text * 3, tokenizer)
        assert tokens.ids.tolist() == tokenizer.encode(text, add_special_tokens=False).ids
        if count := len(tokens.ids):  # Whatever the tokenizer folds or drops, no byte is lost.
            sizes = bytes_between(text, tokens, [0, count // 2, count], tokenizer)
            assert sizes.min() >= 0 and sizes.sum() == len(text.encode())

    check()
    assert tokenizer.to_str() == before


@pytest.mark.parametrize("unit", [PROSE, "a", " ", "的一是了", "<|endoftext|>"])
def test_gpt2_never_sees_more_than_one_piece_at_once(tokenizer, unit):
    class Watched:
        post_processor, longest = None, 0

        def encode(self, text, **options):
            self.longest = max(self.longest, len(text))
            return tokenizer.encode(text, **options)

    text, watched = unit * (40_000 // len(unit)), Watched()
    ids = tokenise(text, watched).ids.tolist()
    assert watched.longest == tokenising.PIECE_CHARACTERS
    assert ids == tokenizer.encode(text).ids and END_OF_TEXT not in ids
    assert encode(["a", text, ""]) == [[64], ids, []]


@pytest.mark.parametrize("family", ["gpt2", "llama2"])
def test_a_cut_character_gives_each_side_its_own_bytes(family):
    tokenizer = tokenizer_of(family)
    tokens = tokenise(FOREIGN, tokenizer)
    spellings = map(tokenizer.id_to_token, tokens.ids)
    truth = [1 if one.startswith("<0x") else len(one) for one in spellings]
    assert bytes_spelt(tokens.ids[:, None], tokenizer).tolist() == truth
    truth[0] -= family == "llama2"  # Its first token is a space that is not in the text.
    assert bytes_between(FOREIGN, tokens, range(len(truth) + 1), tokenizer).tolist() == truth


@pytest.mark.parametrize("family", ["gpt2", "llama2"])
def test_decoding_drops_a_cut_character_and_nothing_else(family):
    tokenizer = tokenizer_of(family)
    ids = tokenise("ሰላምለ", tokenizer).ids.tolist()[-12:]
    for (start, end), text in {(0, 12): "ሰላምለ", (1, 11): "ላም", (2, 10): "ላም", (3, 9): "ላም"}.items():
        assert whole_characters(ids[start:end], tokenizer) == text


def test_special_and_unspelt_ids_stand_for_no_bytes(tokenizer):
    rows = np.array([[*encode(["a café"])[0], END_OF_TEXT, 50260]])
    assert bytes_spelt(rows, tokenizer).tolist() == [7]
    assert is_gpt2(tokenizer) and not is_gpt2(tokenizer_of("gpt2"))


def test_a_tables_documents_are_joined_by_the_end_token(tokenizer, tmp_path):
    (tmp_path / "t.csv").write_text("id,body\n1,a café\n2,the work\n", "utf-8")
    rows = text_slice(tmp_path / "t.csv", 2, tokenizer, "body")
    spelt = [tokenizer.decode(row, False) for row in rows.ids.tolist()]
    assert spelt == ["a café<|endoftext|>", "<|endoftext|>the work"]
    assert rows.text_bytes.tolist() == [6, 8]


def test_every_window_starts_with_the_start_token_and_scores_new_tokens(tmp_path):
    (tmp_path / "t.txt").write_text(PROSE, "utf-8")
    tokenizer = tokenizer_of("llama3")
    start, *ids = tokenizer.encode(PROSE).ids
    rows = text_slice(tmp_path / "t.txt", 4, tokenizer)
    windows = [ids[low:high] for low, high in pairwise(range(0, len(ids) + 1, 4))]
    assert rows.ids.tolist() == [[start, *window] for window in windows] and "<s>" in rows.protocol
    sizes = [len(tokenizer.decode(window).encode()) for window in windows]
    assert rows.text_bytes.tolist() == sizes and rows.every(2).text_bytes.tolist() == sizes[::2]
