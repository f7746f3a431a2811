"""Reads the files that people type, and writes files either whole or not at all."""

import io
import os
import re
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from cl33.bundle.damage import LFS_CAUSE, LFS_POINTER
from cl33.errors import AuditError, first_line

MAX_TOML_BYTES = 1 << 20
# The time to parse a dotted key grows with the square of its parts. Our own keys have up to four.
MAX_KEY_PARTS = 16
# A file is written as ".<process id>.<its name>" first. This pattern matches the first part.
SCRATCH_PREFIX = r"\.\d+\."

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


def read_text(path: Path, limit: int | None = None) -> str:
    """Reads UTF-8, with or without a byte order mark. Every line ending becomes a line feed."""
    try:
        with path.open("rb") as file:  # A pipe has no size to ask for beforehand.
            data = file.read(-1 if limit is None else limit + 1)
        if limit is not None and len(data) > limit:
            raise AuditError(f"{path}: larger than the limit of {limit:,} bytes")
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"not UTF-8 text at line {line:,} (UTF-16 or a Windows code page, perhaps)"
        raise AuditError(f"{path}: {cause}; save it as UTF-8") from error
    except OSError as error:
        raise AuditError(f"{path}: {first_line(error)}") from error
    if text.startswith(LFS_POINTER.decode()):
        raise AuditError(f"{path}: {LFS_CAUSE}")
    return text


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
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only if the block finishes.

    A symbolic link at `path` is replaced, and its target is left alone. Give `torch.save` an open
    file, not the path, or a full disk is not recognised.
    """
    scratch = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        _remove_scratch_files(path)
        yield scratch
        if path.is_file() and not path.is_symlink():
            with suppress(OSError):  # Some file systems keep no permissions.
                shutil.copymode(path, scratch)
        scratch.replace(path)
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


def write_text(path: Path, text: str, follow_link: bool = True) -> None:
    """Writes UTF-8 with line feeds. Like a shell, it writes through links, pipes and devices."""
    if follow_link and path.exists() and not path.is_file():
        try:
            path.write_text(text, encoding="utf-8", newline="\n")
        except OSError as error:
            raise AuditError(f"{path}: cannot write: {first_line(error)}") from error
        return
    target = Path(os.path.realpath(path)) if follow_link and path.is_symlink() else path
    with replacing(target) as scratch:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_text(text, encoding="utf-8", newline="\n")


def copy_file(source: Path, path: Path) -> None:
    with replacing(path) as scratch:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, scratch)
