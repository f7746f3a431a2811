"""From text to a slice: a user's file, or WikiText."""

import tempfile
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from cl33.bundle.download import hub_file
from cl33.bundle.files import read_text
from cl33.bundle.ledger import Dataset
from cl33.bundle.slices import Slice
from cl33.bundle.tokenizer import encode
from cl33.errors import AuditError, first_line

MAX_TEXT_BYTES = 32 << 20


def windows(name: str, ids: list[int], window: int) -> Slice:
    """Rows of window + 1 ids at stride `window`, so that no token is scored twice.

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


def text_slice(path: Path, window: int, tokenizer: Tokenizer | None = None) -> Slice:
    return windows(str(path), encode([read_text(path, MAX_TEXT_BYTES)], tokenizer)[0], window)


def typed_slice(text: str, context: int) -> Slice:
    """One row, for decoding."""
    ids = encode([text.encode(errors="replace").decode()])[0]
    if not 0 < len(ids) <= context:
        raise AuditError(f"--text: has {len(ids):,} tokens; the model takes 1 to {context:,}")
    return Slice("the text", np.array([ids], np.int32), protocol="one row")


def wikitext_slice(
    dataset: Dataset,
    path: Path | None = None,
    window: int | None = None,
    tokenizer: Tokenizer | None = None,
) -> Slice:
    """The Hub's rows joined by two newlines. `path` is wiki.test.raw or the Hub's parquet file."""
    name = path.name if path else dataset.repository
    if path is None:
        try:
            options = {"repo_type": "dataset", "revision": dataset.revision}
            path = hub_file(dataset.repository, dataset.file, **options)
        except AuditError as error:
            raise AuditError(f"{error}, or pass --wikitext FILE") from error
    rows = _parquet_rows(path) if path.suffix == ".parquet" else _raw_rows(path)
    text = "\n\n".join(rows)
    ids = encode([text])[0]
    digest = Slice(name, np.array([ids], np.int32)).sha256
    if (len(ids), digest) != (dataset.tokens, dataset.sha256):
        raise AuditError(
            f"{name}: not WikiText-103's raw test split: {len(ids):,} tokens with sha256"
            f" {digest[:12]}..., expected {dataset.tokens:,} with {dataset.sha256[:12]}..."
        )
    ids = encode([text], tokenizer)[0] if tokenizer else ids
    return windows("WikiText-103 test", ids, min(window or dataset.window, dataset.window))


def _raw_rows(path: Path) -> list[str]:
    """As the Hub has them: each line with its newline, and blank lines as empty strings."""
    lines = read_text(path, MAX_TEXT_BYTES).removesuffix("\n").split("\n")
    return [f"{line}\n" if line.strip() else "" for line in lines]


def _parquet_rows(path: Path) -> list[str]:
    import datasets

    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise AuditError(f"{path}: larger than the limit of {MAX_TEXT_BYTES:,} bytes")
        with tempfile.TemporaryDirectory() as cache:
            table = datasets.Dataset.from_parquet(str(path), cache_dir=cache, keep_in_memory=True)
            return list(table["text"])
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise AuditError(f"{path}: not a parquet file of text rows: {first_line(error)}") from error
