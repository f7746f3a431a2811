"""Reads documents from text files, from tables with one in each row, and from the Hub."""

import csv
import json
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cl33.bundle.damage import incompleteness
from cl33.bundle.download import explain
from cl33.bundle.files import copy_file, read_text, write_text
from cl33.bundle.folders import TABLE_SUFFIXES
from cl33.bundle.peer import split_revision
from cl33.errors import AuditError, first_line

DEFAULT_COLUMN = "text"
SPREADSHEETS = (".csv", ".tsv")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


def read_documents(path: Path, column: str | None = None, limit: int | None = None) -> list[str]:
    """A table holds one document in each row, and any other file is one document."""
    if not is_table(path):
        return [read_text(path, limit)]
    if limit is not None and path.stat().st_size > limit:
        raise AuditError(f"{path}: larger than the limit of {limit:,} bytes")
    if cause := incompleteness(path):
        raise AuditError(f"{path}: {cause}")
    with _quiet_datasets() as datasets, tempfile.TemporaryDirectory() as scratch:
        if not (copy := _clean_copy(path, Path(scratch))).stat().st_size:
            return []
        options = {"cache_dir": scratch, "keep_in_memory": True}
        try:
            table = _read_table(datasets.Dataset, copy, column, **options)
        except Exception as error:  # It passes on the errors of pandas and pyarrow.
            cause = _first_bad_line(path) or first_line(error.__cause__ or error)[:200]
            raise AuditError(f"{path}: not a {path.suffix} table of text: {cause}") from error
        return _texts(table, column, path)


def _first_bad_line(path: Path) -> str:
    lines = read_text(path).split("\n") if path.suffix.lower() in (".jsonl", ".ndjson") else []
    for number, line in enumerate(lines, 1):
        try:
            json.loads(line.strip() or "{}")
        except (ValueError, RecursionError):
            return f"line {number:,} is not JSON: {line[:40]!r}"
    return ""


def _clean_copy(path: Path, folder: Path) -> Path:
    """`datasets` takes a path for a pattern, and trips over a byte order mark or a blank line."""
    copy = folder / f"table{path.suffix.lower()}"
    if copy.suffix == ".parquet":
        copy_file(path, copy)
    elif copy.suffix in SPREADSHEETS:
        write_text(copy, read_text(path).lstrip("\n"))
    else:
        write_text(copy, "".join(f"{one}\n" for one in read_text(path).split("\n") if one.strip()))
    return copy


def _read_table(dataset: Any, path: Path, column: str | None, **options: Any) -> Any:
    if path.suffix == ".parquet":
        return dataset.from_parquet(str(path), **options)
    if path.suffix not in SPREADSHEETS:
        return dataset.from_json(str(path), **options)
    with path.open(encoding="utf-8") as file:
        header = file.readline()
    # Spreadsheets part their cells by whichever of these their country uses.
    separator = max("\t,;" if path.suffix == ".tsv" else ",;\t", key=header.count)
    name = _column_among(next(csv.reader([header], delimiter=separator)), column)
    # A converter keeps a document that reads "NA" or "1920" as the text that it is.
    options |= {"sep": separator, "converters": {name: str}, "na_filter": False, "index_col": False}
    with warnings.catch_warnings():
        # A row with an unquoted separator has too many cells, and pandas would drop the rest.
        warnings.filterwarnings("error", "Length of header")
        return dataset.from_csv(str(path), **options)


def _column_among(names: list[str], column: str | None) -> str:
    """A header may have other capitals or stray spaces, if that leaves no doubt."""
    wanted = column or DEFAULT_COLUMN
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return alike[0] if len(alike) == 1 else wanted


def hub_documents(name: str, subset: str | None, split: str, column: str | None) -> list[str]:
    """`name` is ORG/NAME[@REVISION]. None of the dataset's own code runs."""
    repository, revision = split_revision(name)
    with _quiet_datasets() as datasets:
        try:
            table = datasets.load_dataset(repository, subset, split=split, revision=revision)
        except Exception as error:  # It passes on the errors of the Hub client.
            cause = f"no such file or folder, and cannot load it from the Hub: {explain(error)}"
            raise AuditError(f"{name}: {cause}") from error
        return _texts(table, column, name)


def _texts(table: Any, column: str | None, origin: object) -> list[str]:
    column = _column_among(table.column_names, column)
    if column not in table.column_names:
        names = ", ".join(map(repr, table.column_names[:12]))
        cure = "name one with --text-column, or a recipe's text_column"
        raise AuditError(f"{origin}: has no column {column!r}, only {names}; {cure}")
    texts = table.data.column(column).to_pylist()
    if wrong := [one for one in texts if not isinstance(one, str | None)]:
        raise AuditError(f"{origin}: {column!r} holds {repr(wrong[0])[:40]}, which is not text")
    return [re.sub(r"\r\n?", "\n", text) for text in texts if text]  # As in a text file.


@contextmanager
def _quiet_datasets() -> Iterator[Any]:
    """It draws a progress bar for each file, and logs an error that we give in one line."""
    import datasets

    verbosity, had_bars = datasets.logging.get_verbosity(), datasets.is_progress_bar_enabled()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.disable_progress_bars()
    try:
        yield datasets
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()
