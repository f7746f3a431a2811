"""Finds the documents in a folder."""

import sys
from collections import defaultdict
from fnmatch import fnmatchcase
from itertools import filterfalse
from pathlib import Path, PurePath

from cl33.bundle.files import uncompressed
from cl33.bundle.folders import is_hidden

TEXT_FILES = "**/*.txt"
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
# A folder's documents are its files of the first of these kinds that it has. A .json file comes
# last, because one that lies among other files usually describes them.
DOCUMENT_KINDS = (
    (".txt",),
    (".md", ".markdown", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"),
    (".json",),
)
NAMES_SHOWN = 3


def find_documents(folder: Path, pattern: str = TEXT_FILES) -> list[Path]:
    """Returns a folder's documents, in the same order on every platform.

    Hidden files are left out unless the pattern spells out their dot, because they are often
    copies: Jupyter's checkpoint of a held-out document must not be trained on. Skipped files are
    listed on standard error.
    """
    spelt_out = [part for part in PurePath(pattern).parts if is_hidden(part)]

    def is_unwanted(part: str) -> bool:
        return is_hidden(part) and not any(fnmatchcase(part, named) for named in spelt_out)

    documents: list[Path] = []
    left_out: dict[str, list[str]] = defaultdict(list)
    # With the default pattern every file is looked at, since the user may expect any to count.
    takes_all_text = pattern == TEXT_FILES
    for path in sorted(folder.glob("**/*" if takes_all_text else pattern), key=lambda p: p.parts):
        name = path.relative_to(folder)
        if path.is_dir() and not (takes_all_text and path.is_symlink()):
            continue
        if any(map(is_unwanted, name.parts)):
            reason = "hidden or left by a tool"
        elif not path.is_file():
            reason = "links to a folder or to nothing"
        else:
            documents.append(path)
            continue
        left_out[reason].append(name.as_posix())
    if takes_all_text:
        documents, others = _of_one_kind(documents)
        kinds = " or ".join(sorted(set(map(_suffix, documents)))) or "a kind of text"
        for path in others:
            reason = "about the corpus" if _is_about(path) else f"not {kinds}"
            left_out[reason].append(path.relative_to(folder).as_posix())
    for reason, names in left_out.items():
        shown = ", ".join(map(repr, names[:NAMES_SHOWN])) + ", ..." * (len(names) > NAMES_SHOWN)
        print(f"{folder}: left out {len(names):,} ({reason}): {shown}", file=sys.stderr)
    return documents


def _suffix(path: Path) -> str:
    return uncompressed(path).suffix.lower()


def _is_about(path: Path) -> bool:
    """Whether the file is a README or a licence, whose suffix may differ from the corpus's."""
    return uncompressed(path).stem.lower() in ("readme", "licence", "license", "copying", "notice")


def _of_one_kind(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Splits a folder's files into its documents and the rest."""
    suffixes = {_suffix(path) for path in files if not _is_about(path)}
    kind = next((kind for kind in DOCUMENT_KINDS if suffixes.intersection(kind)), (".txt",))

    def is_document(path: Path) -> bool:
        # Among .txt files, a README.txt is a document like any other.
        return _suffix(path) in kind and (".txt" in kind or not _is_about(path))

    return list(filter(is_document, files)), list(filterfalse(is_document, files))
