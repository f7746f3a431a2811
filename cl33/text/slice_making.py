"""Makes a bundle's two evaluation sets from held-out text: one for the LM, one for the probe."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from cl33.bundle.files import replacing
from cl33.bundle.slices import Ids
from cl33.errors import AuditError
from cl33.text.documents import MAX_TEXT_BYTES, read_documents
from cl33.text.finding import find_documents
from cl33.text.tokenizer import encode, id_count, load_tokenizer, separator

FROZEN, HELDOUT = "frozen.npy", "heldout.npz"
# By default the sources share this many rows between them.
FROZEN_ROWS, HELDOUT_ROWS = 12, 48
TOKENISED_TOGETHER = 64


def document_ids(texts: list[str], tokenizer: Tokenizer | None = None) -> list[Ids]:
    """Tokenises each document, by default with GPT-2's tokens, and ends it with the separator."""
    tokenizer = tokenizer or load_tokenizer()
    ending = [] if (token := separator(tokenizer)) is None else [token]
    kind = np.uint16 if id_count(tokenizer) <= 1 << 16 else np.int32
    return [
        np.array(ids + ending, kind)
        for start in range(0, len(texts), TOKENISED_TOGETHER)
        for ids in encode(texts[start : start + TOKENISED_TOGETHER], tokenizer)
    ]


def read_sources(
    path: Path, tokenizer: Tokenizer | None = None, column: str | None = None
) -> dict[str, Ids]:
    """Tokenises a file, or a folder of them whose subfolders are the sources."""
    texts: dict[str, list[str]] = {}
    for file in [path] if path.is_file() else find_documents(path):
        source = next(iter(file.relative_to(path).parts[:-1]), "text")
        if found := read_documents(file, column, MAX_TEXT_BYTES):
            texts.setdefault(source, []).extend(found)
    if not texts:
        raise AuditError(f"{path}: neither a file of text nor a folder with such files")
    return {name: np.concatenate(document_ids(some, tokenizer)) for name, some in texts.items()}


def spread_rows(stream: Ids, count: int, length: int) -> Ids:
    """Returns up to `count` distinct rows that do not overlap, evenly spaced over the stream."""
    windows = stream[: len(stream) // length * length].reshape(-1, length)
    windows = windows[np.sort(np.unique(windows, axis=0, return_index=True)[1])]
    count = min(count, len(windows))
    return windows[np.arange(count) * len(windows) // max(count, 1)]


def cut_slices(
    streams: dict[str, Ids], context: int, frozen: int | None = None, heldout: int | None = None
) -> tuple[Ids, dict[str, Ids]]:
    """Takes `frozen` rows and `heldout` rows from each source, chosen by position alone.

    No row is in both slices. Frozen rows have context + 1 ids, and held-out rows have context ids.
    """
    frozen = frozen or -(-FROZEN_ROWS // len(streams))
    heldout = heldout or -(-HELDOUT_ROWS // len(streams))
    frozen_rows, heldout_rows = [], {}
    for source, stream in streams.items():
        rows = spread_rows(stream, frozen + heldout, context + 1)
        if len(rows) < 2:
            raise AuditError(
                f"source {source}: its {len(stream):,} held-out tokens are too few for two"
                f" different rows of {context + 1:,}; add text, or use a shorter context"
            )
        count = max(1, len(rows) * frozen // (frozen + heldout))
        chosen = np.arange(count) * len(rows) // count
        frozen_rows.append(rows[chosen])
        heldout_rows[source] = np.delete(rows, chosen, axis=0)[:, :-1]
    return np.concatenate(frozen_rows), heldout_rows


def write_slices(folder: Path, frozen: Ids, heldout: dict[str, Ids]) -> None:
    counts = [len(rows) for rows in heldout.values()]
    with replacing(folder / FROZEN) as scratch:
        np.save(scratch, frozen.astype(np.int32))
    if not heldout:
        return
    with replacing(folder / HELDOUT) as scratch:
        np.savez_compressed(
            scratch,
            ids=np.concatenate(list(heldout.values())),
            src_id=np.repeat(np.arange(len(counts), dtype=np.int16), counts),
            sources=np.array(list(heldout)),
        )
