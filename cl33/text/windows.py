"""Makes a slice from text: a user's file, a typed passage, or WikiText."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cl33.bundle.download import hub_file
from cl33.bundle.files import read_text
from cl33.bundle.ledger import Dataset
from cl33.bundle.slices import Slice
from cl33.errors import AuditError
from cl33.text.byte_counts import bytes_between
from cl33.text.documents import MAX_TEXT_BYTES, read_column, read_documents
from cl33.text.tokenising import Tokens, tokenise
from cl33.text.tokenizer import encode, load_tokenizer, separator, start_token


def windows(name: str, ids: Sequence[int] | NDArray[np.int32], window: int) -> Slice:
    """Cuts rows of window + 1 ids at stride `window`, so that no token is scored twice.

    At window 2, [a, b, c, d, e, f] gives [a, b, c] and [c, d, e]. A text shorter than one window is
    one short row.
    """
    if len(ids) < 2:
        raise AuditError(f"{name}: too short: scoring needs 2 tokens, and it has {len(ids)}")
    window = min(window, len(ids) - 1)
    rows = np.lib.stride_tricks.sliding_window_view(np.array(ids, np.int32), window + 1)[::window]
    protocol = (
        f"{len(ids):,} tokens in windows of {window + 1:,} ids at stride {window:,};"
        f" the last {(len(ids) - 1) % window:,} are not scored"
    )
    return Slice(name, rows.copy(), protocol=protocol)


def started_windows(name: str, ids: NDArray[np.int32], window: int, tokenizer: Tokenizer) -> Slice:
    """A model whose tokenizer asks for a start token has never seen a row without it.

    So there each row starts with it: at window 2, [a, b, c, d, e] gives [<s>, a, b], [<s>, c, d].
    """
    if (start := start_token(tokenizer)) is None:
        return windows(name, ids, window)
    rows = windows(name, np.append(start, ids), window)
    rows.ids[:, 0] = start
    told = f"each window's first id is the start token {tokenizer.id_to_token(start)}"
    return replace(rows, protocol=f"{rows.protocol}; {told}")


def _scoring_slice(
    name: str, text: str, tokens: Tokens, window: int, tokenizer: Tokenizer
) -> Slice:
    """Cuts a text into windows, and counts the bytes of text that each window scores."""
    rows = started_windows(name, tokens.ids, window, tokenizer)
    first_scored = int(start_token(tokenizer) is None)
    count, length = rows.ids.shape
    edges = [first_scored + row * (length - 1) for row in range(count + 1)]
    return replace(rows, text_bytes=bytes_between(text, tokens, edges, tokenizer))


def text_slice(path: Path, window: int, tokenizer: Tokenizer, column: str | None = None) -> Slice:
    """A table's documents are joined by the end token, which stands for no bytes of text."""
    texts = read_documents(path, column, MAX_TEXT_BYTES) or [""]
    end = separator(tokenizer)
    ids, positions, offset = [], [], 0
    for text in texts:
        tokens = tokenise(text, tokenizer)
        if offset and end is not None:
            ids.append(np.array([end], np.int32))
            positions.append(np.array([offset], np.int32))
        ids.append(tokens.ids)
        positions.append(offset + tokens.positions[:-1])
        offset += len(text)
    joined = Tokens(np.concatenate(ids), np.concatenate([*positions, [offset]], dtype=np.int32))
    return _scoring_slice(str(path), "".join(texts), joined, window, tokenizer)


def typed_slice(text: str, context: int, tokenizer: Tokenizer) -> Slice:
    """Makes one row for the probe to decode."""
    ids = encode([text.encode(errors="replace").decode()], tokenizer)[0]
    if ids and (start := start_token(tokenizer)) is not None:
        ids.insert(0, start)
    if not 0 < len(ids) <= context:
        raise AuditError(f"the text has {len(ids):,} tokens; the model takes 1 to {context:,}")
    return Slice("the text", np.array([ids], np.int32), protocol="one row")


def wikitext_slice(
    dataset: Dataset,
    path: Path | None = None,
    window: int | None = None,
    tokenizer: Tokenizer | None = None,
) -> Slice:
    """Joins the Hub's rows with two newlines. `path` is wiki.test.raw or the Hub's parquet file.

    The text is recognised by its GPT-2 ids, whichever tokenizer then cuts it.
    """
    name = path.name if path else dataset.repository
    if path is None:
        try:
            options = {"repo_type": "dataset", "revision": dataset.revision}
            path = hub_file(dataset.repository, dataset.file, **options)
        except AuditError as error:
            raise AuditError(f"{error}, or pass --wikitext FILE") from error
    is_parquet = path.suffix == ".parquet"
    text = "\n\n".join(read_column(path, limit=MAX_TEXT_BYTES) if is_parquet else _raw_rows(path))
    gpt2 = load_tokenizer()
    tokens = tokenise(text, gpt2)
    count, digest = len(tokens.ids), Slice(name, tokens.ids[None]).sha256
    if (count, digest) != (dataset.tokens, dataset.sha256):
        raise AuditError(
            f"{name}: not WikiText-103's raw test split: {count:,} tokens with sha256"
            f" {digest[:12]}..., expected {dataset.tokens:,} with {dataset.sha256[:12]}..."
        )
    if tokenizer is not None and tokenizer is not gpt2:
        tokens = tokenise(text, tokenizer)
    window = min(window or dataset.window, dataset.window)
    return _scoring_slice("WikiText-103 test", text, tokens, window, tokenizer or gpt2)


def _raw_rows(path: Path) -> list[str]:
    """Returns the rows as the Hub has them: a line keeps its newline, and a blank line is empty."""
    lines = read_text(path, MAX_TEXT_BYTES).removesuffix("\n").split("\n")
    return [f"{line}\n" if line.strip() else "" for line in lines]
