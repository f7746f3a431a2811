"""The one reader of corpora: text files, tables with a document in each row, and Hub datasets.

Only the text column is read, and no type is inferred. `datasets` and pandas infer types, so with
them one odd cell can change every document.
"""

import csv
import json
import re
import sys
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from cl33.bundle.damage import incompleteness
from cl33.bundle.download import explain
from cl33.bundle.files import read_lines, read_text, too_large, uncompressed, validate
from cl33.bundle.hub_model import split_revision
from cl33.bundle.inputs import reading
from cl33.errors import AuditError, first_line
from cl33.text.chat import Conversation
from cl33.text.finding import TABLE_SUFFIXES

DEFAULT_COLUMN = "text"
MAX_TEXT_BYTES = 32 << 20
# Escapes and other columns make a row longer than its text. A JSON array counts as one row.
MAX_ROW_BYTES = 256 << 20

# A table's header is looked for in so many lines, and a TSV file's quoting in so many characters.
HEADER_WITHIN, QUOTING_WITHIN = 20, 64 << 20
# A quoted cell that holds a quotation mark, which is then doubled.
_ESCAPING = re.compile(r'"[^"]*(?:""[^"]*)+"')

# A cell's place in its file, such as "line 3", and its value.
Cell = tuple[str, object]


def is_table(path: Path) -> bool:
    return uncompressed(path).suffix.lower() in TABLE_SUFFIXES


def read_documents(path: Path, column: str | None = None, limit: int | None = None) -> list[str]:
    """A table holds one document in each row, and any other file is one document."""
    texts = read_column(path, column, limit) if is_table(path) else [read_text(path, limit)]
    return [text for text in texts if text.strip()]


def read_column(path: Path, column: str | None = None, limit: int | None = None) -> list[str]:
    """Returns every row's text, empty or not. Reading stops once they exceed `limit` bytes."""
    readers = {".parquet": _parquet_cells, ".csv": _csv_cells, ".tsv": _csv_cells}
    read = readers.get(uncompressed(path).suffix.lower(), _json_cells)
    return _texts(read(path, column or DEFAULT_COLUMN), path, limit)


def read_conversations(path: Path) -> list[Conversation]:
    """Reads a JSON table whose rows have `messages` and no text. Any other file gives none."""
    if not path.is_file() or uncompressed(path).suffix.lower() not in (".jsonl", ".json"):
        return []
    _, first = next(rows := _json_rows(path), ("", None))
    rows.close()
    if not isinstance(first, dict) or "messages" not in first or _matches(first, DEFAULT_COLUMN):
        return []
    return [validate(Conversation, row, f"{path}: {place}") for place, row in _json_rows(path)]


def hub_documents(name: str, subset: str | None, split: str, column: str | None) -> list[str]:
    """`name` is ORG/NAME[@REVISION]. None of the dataset's own code runs."""
    from datasets import load_dataset

    repository, revision = split_revision(name)
    try:
        table = load_dataset(repository, subset, split=split, revision=revision)
    except Exception as error:  # It passes on the errors of the Hub client.
        cause = f"no such file or folder, and cannot load it from the Hub: {explain(error)}"
        raise AuditError(f"{name}: {cause}") from error
    column = _column_among(table.column_names, column or DEFAULT_COLUMN, name)
    return _texts(_numbered(table.select_columns(column)[:][column]), name)


def _texts(cells: Iterable[Cell], origin: object, limit: int | None = None) -> list[str]:
    texts, size, absent = [], 0, 0
    for place, text in cells:
        if text is None:
            absent += 1
            continue
        if not isinstance(text, str):
            raise AuditError(f"{origin}: {place} holds {repr(text)[:40]}, which is not text")
        try:
            size += len(text.encode())
        except UnicodeEncodeError as error:
            raise AuditError(f"{origin}: {place} holds half of a surrogate pair") from error
        if limit is not None and size > limit:
            raise too_large(origin, limit)
        texts.append(re.sub(r"\r\n?", "\n", text))  # Lines end as they do in a text file.
    if absent:
        print(f"{origin}: left out {absent:,} (rows with no text)", file=sys.stderr)
    return texts


def _numbered(values: Iterable[object]) -> Iterator[Cell]:
    return ((f"row {number:,}", value) for number, value in enumerate(values, 1))


def _matches(names: Iterable[str], column: str) -> list[str]:
    """If no name is exactly the column's, other capitals and stray spaces are accepted."""
    alike = [name for name in names if name.strip().casefold() == column.strip().casefold()]
    return [name for name in alike if name == column] or alike


def _column_among(names: list[str], column: str, origin: object) -> str:
    if len(found := _matches(names, column)) > 1:
        raise AuditError(f"{origin}: has {len(found)} columns named {column!r}; rename the others")
    if not found:
        shown = ", ".join(repr(name[:40]) for name in names[:12])
        cure = "name one with --text-column, or a recipe's text_column"
        raise AuditError(f"{origin}: has no column {column!r}, only {shown}; {cure}")
    return found[0]


def _csv_cells(path: Path, column: str) -> Iterator[Cell]:
    lines = read_lines(path, MAX_ROW_BYTES)
    opening = list(islice((one for one in enumerate(lines, 1) if one[1].strip()), HEADER_WITHIN))
    if not opening:
        return
    lines.close()

    def separator_of(line: str) -> str:
        """Spreadsheets separate their cells by whichever of these their locale uses."""
        return max("\t,;" if ".tsv" in path.name.lower() else ",;\t", key=line.count)

    def names_the_column(line: str) -> bool:
        return bool(_matches((one.strip(' "\n') for one in line.split(separator_of(line))), column))

    start, header = next((one for one in opening if names_the_column(one[1])), opening[0])
    separator = separator_of(header)
    is_plain = separator == "\t" and not _has_quoting(path, start)
    rows = csv.reader(
        islice(read_lines(path, MAX_ROW_BYTES), start - 1, None),
        delimiter=separator,
        skipinitialspace=f"{separator} " in header,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        strict=True,
    )
    csv.field_size_limit(MAX_ROW_BYTES)
    place = f"line {start:,}"
    try:
        names = next(rows)
        index = names.index(_column_among(names, column, f"{path}: {place}, read as the header"))
        place = f"line {start + rows.line_num:,}"
        for row in rows:
            if len(row) == len(names):
                yield place, row[index]
            elif any(map(str.strip, row)):
                raise csv.Error(f"it has {len(row)} cells, and the header {len(names)}")
            place = f"line {start + rows.line_num:,}"
    except csv.Error as error:
        rule = f'quote a cell that holds {separator!r} or a line break, and write " as "", not \\"'
        raise AuditError(f"{path}: {place}: {error}; {rule}") from error


def _has_quoting(path: Path, start: int) -> bool:
    """Plain TSV has none. A spreadsheet quotes a cell with a tab, line break or quotation mark."""
    lines, seen = islice(read_lines(path, MAX_ROW_BYTES), start - 1, None), 0
    columns = len((header := next(lines)).split("\t"))
    for number, line in enumerate(lines, start + 1):
        cells, seen = line.rstrip("\n").split("\t"), seen + len(line)
        if seen > QUOTING_WITHIN or header.startswith('"'):
            break
        if (line.strip() and len(cells) != columns) or any(map(_ESCAPING.fullmatch, cells)):
            return True
        if columns == 1 and line.startswith('"') and line.count('"') % 2:
            cause = "its quotation mark may be text, or may open a cell of several lines"
            raise AuditError(f"{path}: line {number:,}: {cause}; add a second column, or use CSV")
    return header.startswith('"')


def _json_cells(path: Path, column: str) -> Iterator[Cell]:
    names: dict[str, None] = {}
    for place, row in _json_rows(path):
        if not isinstance(row, dict):
            raise AuditError(f"{path}: {place} is not a JSON object: {repr(row)[:40]}")
        names |= dict.fromkeys(row)
        has_text = _matches(row, column)
        yield place, row[_column_among(has_text, column, f"{path}: {place}")] if has_text else None
    if names and not _matches(names, column):
        _column_among(list(names), column, path)


def _json_rows(path: Path) -> Generator[Cell]:
    """Reads JSON Lines, or one array. A number stays as it is written, and NaN counts as null."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    lines = read_lines(path, MAX_ROW_BYTES)
    for number, text in enumerate(lines, 1):
        if is_array := text.lstrip().startswith("["):
            lines.close()
            number, text = 1, read_text(path, MAX_ROW_BYTES)
        if not text.strip():
            continue
        try:
            value: Any = decoder.decode(text.rstrip())
        except (ValueError, RecursionError) as error:
            offset = getattr(error, "lineno", 1) - 1
            line = text.split("\n")[offset].strip()[:40]
            cause = f"line {number + offset:,} is not JSON ({getattr(error, 'msg', 'too deep')})"
            raise AuditError(f"{path}: {cause}: {line!r}; give one object on each line") from error
        yield from _numbered(value) if is_array else [(f"line {number:,}", value)]


def _parquet_cells(path: Path, column: str) -> Iterator[Cell]:
    from pyarrow import ArrowException, parquet

    try:
        with reading(path).open("rb") as file:
            table = parquet.ParquetFile(file)
            name = _column_among(table.schema_arrow.names, column, path)
            # Batches are small, because a few bytes on disk can expand to many long documents.
            batches = (batch[0] for batch in table.iter_batches(16, columns=[name]))
            texts = (batch.cast("large_string").to_pylist() for batch in batches)
            yield from _numbered(chain.from_iterable(texts))
    except (OSError, ArrowException) as error:
        cause = incompleteness(path) or f"not a parquet table of text: {first_line(error)}"
        raise AuditError(f"{path}: {cause}") from error
