"""Makes a slice from text: a user's file, a typed passage, or WikiText."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from cl33.bundle.byte_counts import bytes_between
from cl33.bundle.damage import incompleteness
from cl33.bundle.download import hub_file
from cl33.bundle.files import read_text
from cl33.bundle.ledger import Dataset
from cl33.bundle.slices import Slice
from cl33.bundle.tokenising import Tokens, tokenise
from cl33.bundle.tokenizer import encode, load_tokenizer, start_token
from cl33.errors import AuditError, first_line

MAX_TEXT_BYTES = 32 << 20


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


def _scoring_slice(
    name: str, text: str, tokens: Tokens, window: int, tokenizer: Tokenizer
) -> Slice:
    """Cuts a text into windows, and counts the bytes of text that each window scores.

    A model whose tokenizer asks for a start token has never seen a row without it. So there every
    row starts with it: at window 2, [a, b, c, d, e] gives [<s>, a, b] and [<s>, c, d].
    """
    start = start_token(tokenizer)
    if start is None:
        rows, first_scored = windows(name, tokens.ids, window), 1
    else:
        rows, first_scored = windows(name, np.append(start, tokens.ids), window), 0
        rows.ids[:, 0] = start
        spelling = tokenizer.id_to_token(start)
        protocol = f"{rows.protocol}; each window's first id is the start token {spelling}"
        rows = replace(rows, protocol=protocol)
    count, length = rows.ids.shape
    edges = [first_scored + row * (length - 1) for row in range(count + 1)]
    return replace(rows, text_bytes=bytes_between(text, tokens, edges, tokenizer))


def text_slice(path: Path, window: int, tokenizer: Tokenizer | None = None) -> Slice:
    text, tokenizer = read_text(path, MAX_TEXT_BYTES), tokenizer or load_tokenizer()
    return _scoring_slice(str(path), text, tokenise(text, tokenizer), window, tokenizer)


def typed_slice(text: str, context: int, tokenizer: Tokenizer | None = None) -> Slice:
    """Makes one row for the probe to decode."""
    tokenizer = tokenizer or load_tokenizer()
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
    text = "\n\n".join(_parquet_rows(path) if path.suffix == ".parquet" else _raw_rows(path))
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


def _parquet_rows(path: Path) -> list[str]:
    """Reads the open file, because `datasets` would take a path with brackets for a pattern."""
    from pyarrow import ArrowException, parquet

    too_large = AuditError(f"{path}: larger than the limit of {MAX_TEXT_BYTES:,} bytes")
    rows: list[str] = []
    size = 0
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise too_large
        if cause := incompleteness(path):
            raise AuditError(f"{path}: {cause}")
        with path.open("rb") as file:
            for batch in parquet.ParquetFile(file).iter_batches(1024, columns=["text"]):
                if (size := size + batch.nbytes) > MAX_TEXT_BYTES:
                    raise too_large
                rows += batch["text"].cast("string").fill_null("").to_pylist()
    except (OSError, KeyError, ArrowException) as error:
        raise AuditError(f"{path}: not a parquet file of text rows: {first_line(error)}") from error
    return rows
