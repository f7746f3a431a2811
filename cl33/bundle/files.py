"""Reads text and TOML files, and writes any file atomically."""

import bz2
import filecmp
import gzip
import io
import json
import lzma
import os
import re
import shutil
import tomllib
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from cl33.bundle.damage import LFS_CAUSE, LFS_POINTER
from cl33.bundle.inputs import has_written, is_input, overwritten, reading
from cl33.errors import AuditError, first_line

MAX_TOML_BYTES = 1 << 20
MAX_JSON_BYTES = 32 << 20
# The time to parse a dotted key grows with the square of its parts. Our own keys have up to four.
MAX_KEY_PARTS = 16
# A file is written as ".<process id>.<its name>" first. This pattern matches the first part.
SCRATCH_PREFIX = r"\.\d+\."

# How a compressed file is opened for reading, by its suffix.
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: import_module("pyarrow").input_stream(path, "zstd"),
}

# A string or a comment. One that is never closed matches too, so that nothing is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)'
    r"|'''.*?(?:'{3,5}|\Z)"
    r'|"(?:\\.|[^"\\\n])*"?'
    r"|'[^'\n]*'?"
    r"|#[^\n]*",
    re.DOTALL,
)

Schema = TypeVar("Schema", bound=BaseModel)


class Section(BaseModel):
    """A table of a TOML file. A misspelt key is an error, never a default."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def uncompressed(path: Path) -> Path:
    """Drops a suffix such as .gz."""
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def too_large(origin: object, limit: int) -> AuditError:
    return AuditError(f"{origin}: its text is larger than the limit of {limit:,} bytes")


def read_text(path: Path, limit: int | None = None) -> str:
    """Reads UTF-8, with or without a byte order mark. Every line ending becomes a line feed."""
    return "".join(_read(path, io.TextIOWrapper.read, limit))


def read_lines(path: Path, limit: int) -> Generator[str]:
    """Reads as `read_text` does, line by line. The limit is on each line."""
    return _read(path, io.TextIOWrapper.readline, limit)


def _read(path: Path, take: Callable[[Any, int], str], limit: int | None) -> Generator[str]:
    opener = DECOMPRESSORS.get(path.suffix.lower(), lambda path: path.open("rb"))
    line = 1
    try:
        # A bad byte becomes a surrogate. That fails to encode below, where its line is known.
        with io.TextIOWrapper(opener(reading(path)), "utf-8-sig", "surrogateescape") as file:
            while text := take(file, -1 if limit is None else limit + 1):
                size = len(text.encode())
                if limit is not None and size > limit:
                    raise too_large(path, limit)
                if line == 1 and text.startswith(LFS_POINTER.decode()):
                    raise AuditError(f"{path}: {LFS_CAUSE}")
                yield text
                line += 1
    except UnicodeEncodeError as error:
        line += error.object.count("\n", 0, error.start)
        guess = "UTF-16, a Windows code page or an archive, perhaps"
        cause = f"not UTF-8 text at line {line:,} ({guess})"
        raise AuditError(f"{path}: {cause}; save it as UTF-8") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise AuditError(f"{path}: {first_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise AuditError(f"{path}: not valid JSON: {first_line(error)}") from error
    if not isinstance(found, dict):
        raise AuditError(f"{path}: must hold one JSON object of settings")
    return found


def validate(schema: type[Schema], data: Any, origin: object) -> Schema:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the unknown key is the better clue.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        where = ".".join(map(str, problem["loc"]))
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            cause = "unknown key"
        elif isinstance(typed := problem["input"], str) and cause.startswith("Input should be"):
            cause += f", not the text {typed[:40]!r}"
        raise AuditError(": ".join(filter(None, (str(origin), where, cause)))) from error


def read_toml(path: Path, schema: type[Schema]) -> Schema:
    return parse_toml(read_text(path, MAX_TOML_BYTES), schema, path)


def parse_toml(text: str, schema: type[Schema], origin: object) -> Schema:
    words = re.split(r"[=,\n\[\]{}]", _STRING_OR_COMMENT.sub("", text))
    if any(word.count(".") >= MAX_KEY_PARTS for word in words):
        raise AuditError(f"{origin}: nested too deeply: a key has over {MAX_KEY_PARTS} parts")
    try:
        return validate(schema, tomllib.loads(text, parse_float=Decimal), origin)
    except RecursionError as error:
        raise AuditError(f"{origin}: nested too deeply") from error
    except ArithmeticError as error:
        raise AuditError(f"{origin}: holds a number with too large an exponent") from error
    except ValueError as error:
        place = re.search(r"line (\d+)", str(error))
        lines = text.rstrip().split("\n")[: int(place[1]) if place else None]
        tables = [line.strip() for line in lines[:-1] if line.lstrip().startswith("[")]
        where = f"{lines[-1].strip()[:80]!r}" + (f" under {tables[-1]}" if tables else "")
        raise AuditError(f"{origin}: not valid TOML: {error}: {where}") from error


@contextmanager
def replacing(path: Path, is_update: bool = False) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only if the block finishes.

    A symbolic link at `path` is replaced, and its target is left alone. Give `torch.save` an open
    file, not the path, or a full disk is not recognised. A file that the run has read is refused,
    unless the write `is_update` of it or changes no byte.
    """
    scratch = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        _remove_scratch_files(path)
        yield scratch
        is_lost = not is_update and not path.is_symlink() and is_input(path)
        if is_lost and not filecmp.cmp(scratch, path, shallow=False):
            raise overwritten(path)
        if path.is_file() and not path.is_symlink():
            with suppress(OSError):  # Some file systems keep no permissions.
                shutil.copymode(path, scratch)
        scratch.replace(path)
        has_written(path)
    except (OSError, RuntimeError) as error:
        # After a failed write, torch fails again while it closes its archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise AuditError(f"{path}: cannot write: {first_line(cause)}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def _remove_scratch_files(path: Path) -> None:
    """Removes what a killed process left of an earlier attempt to write this file."""
    with suppress(OSError):
        for sibling in list(path.parent.iterdir()):
            if re.fullmatch(SCRATCH_PREFIX + re.escape(path.name), sibling.name):
                sibling.unlink()


def write_text(path: Path, text: str, follow_link: bool = True, is_update: bool = False) -> None:
    """Writes UTF-8 with line feeds. Like a shell, it writes through links, pipes and devices."""
    if follow_link and path.exists() and not path.is_file():
        try:
            path.write_text(text, encoding="utf-8", newline="\n")
        except OSError as error:
            raise AuditError(f"{path}: cannot write: {first_line(error)}") from error
        return
    target = Path(os.path.realpath(path)) if follow_link and path.is_symlink() else path
    with replacing(target, is_update) as scratch:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_text(text, encoding="utf-8", newline="\n")


def copy_file(source: Path, path: Path) -> None:
    with replacing(path) as scratch:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, scratch)
