"""Reads the documents of a recipe's source, in a fixed order."""

import re
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote

from cl33.bundle.files import read_text
from cl33.bundle.inputs import reading
from cl33.errors import AuditError, first_line
from cl33.text.documents import hub_documents, is_table, read_documents
from cl33.text.finding import TEXT_FILES, find_documents
from cl33.train.recipe import Source
from cl33.train.staging import exclusive

SYNSETS_A_DOCUMENT = 100
METAMATH_SECTION_CHARACTERS = 12_000


def documents(source: Source, recipe_folder: Path, packages: Path) -> list[str]:
    if source.dataset:
        texts = hub_documents(source.dataset, source.subset, source.split, source.text_column)
    else:
        texts = [text for found in _read_files(source, recipe_folder, packages) for text in found]
    return [text for text in texts if text.strip()]


def require_local_files(sources: Iterable[Source], recipe_folder: Path) -> None:
    for source in sources:
        if local := source.folder or source.file:
            _files(source, recipe_folder / local)


def _files(source: Source, root: Path) -> list[Path]:
    if not root.exists():
        raise AuditError(f"{root}: no such file or folder, for source {source.name}")
    paths = [root] if root.is_file() else find_documents(root, source.files)
    if not paths:
        wanted = source.files.replace(TEXT_FILES, "*.txt, *.md, *.jsonl, *.csv or *.parquet")
        raise AuditError(f"{root}: source {source.name} has no file that matches {wanted}")
    return paths


def _read_files(source: Source, recipe_folder: Path, packages: Path) -> Iterable[Iterable[str]]:
    local = source.folder or source.file
    paths = _files(source, recipe_folder / local if local else _unpacked(source, packages))
    # A pattern may match a tree of source code, whose .json files are plain text, not tables.
    has_tables = source.files == TEXT_FILES or source.text_column or all(map(is_table, paths))
    if source.reader == "text" and has_tables:
        return (read_documents(path, source.text_column) for path in paths)
    return map(READERS[source.reader], paths)


def _unpacked(source: Source, packages: Path) -> Path:
    """Downloads a package and unpacks it, once. Nothing in it is installed or run."""
    package = source.pypi or source.debian or ""
    root = packages / f"{'pypi' if source.pypi else 'debian'}-{quote(package, safe='')}"
    with exclusive(root), tempfile.TemporaryDirectory(dir=packages) as name:
        if root.is_dir():
            return root
        scratch = Path(name)
        if source.pypi:
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
            _run([*pip, "--", package], scratch, package)
            with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
                wheel.extractall(scratch / "tree")
        else:
            _run(["apt-get", "download", "--", package], scratch, package)
            _run(["dpkg-deb", "-x", str(next(scratch.glob("*.deb"))), "tree"], scratch, package)
        (scratch / "tree").rename(root)
    return root


def _run(command: list[str], folder: Path, package: str) -> None:
    cure = "unpack it yourself and give the source a folder"
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except OSError as error:
        raise AuditError(f"{package}: {command[0]}: {first_line(error)}; {cure}") from error
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise AuditError(f"{package}: cannot download ({cause}); {cure}")


def _wordnet(path: Path) -> Iterable[str]:
    """Writes each synset as one line, "word, word: gloss", and drops its pointers."""
    entries = []
    for line in read_text(path).splitlines():
        if line.startswith(" "):  # the licence header
            continue
        head, _, gloss = line.partition(" | ")
        fields = head.split()
        words = fields[4 : 4 + 2 * int(fields[3], 16) : 2]
        entries.append(f"{', '.join(words).replace('_', ' ')}: {gloss.strip()}\n")
    for start in range(0, len(entries), SYNSETS_A_DOCUMENT):
        yield "".join(entries[start : start + SYNSETS_A_DOCUMENT])


def _metamath(path: Path) -> Iterable[str]:
    """Makes one document of each section, without proofs or indentation, and cuts huge ones."""
    text = re.sub(r"\$=\s.*?\s\$\.", "$.", read_text(path), flags=re.DOTALL)
    rule = r"(?:####|#\*#\*|=-=-|-\.-\.)"
    # The first piece is the file's header: a change log and a bibliography.
    for section in re.split(rf"^\$\(\n(?={rule})", text, flags=re.MULTILINE)[2:]:
        lines = (" ".join(line.split()) for line in section.splitlines())
        kept = "\n".join(line for line in lines if line and not re.match(rule, line))
        yield kept[:METAMATH_SECTION_CHARACTERS]


def _r_novels(path: Path) -> Iterable[str]:
    """Makes one document of each chapter in an R lazy-load database of character vectors."""
    try:
        import rdata
    except ImportError as error:
        raise AuditError(f'{path}: reading R data needs: pip install ".[corpus]"') from error
    database = reading(path.with_suffix(".rdx"), path).read_bytes()
    for _, (offset, size) in sorted(rdata.read_rds(path.with_suffix(".rdx"))["variables"].items()):
        serialised = zlib.decompress(database[offset + 4 : offset + size])  # 4 bytes of length
        lines = rdata.conversion.convert(rdata.parser.parse_data(serialised, extension=".rds"))
        yield from re.split(r"^(?=chapter [\dIVXL]+\b)", "\n".join(lines), flags=re.I | re.M)


READERS: dict[str, Callable[[Path], Iterable[str]]] = {
    "text": lambda path: [read_text(path)],
    "wordnet": _wordnet,
    "metamath": _metamath,
    "r-novels": _r_novels,
}
