"""Reading the files that people type, and writing files whole or not at all."""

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

from cl33.errors import AuditError, first_line

MAX_TOML_BYTES = 1 << 20

Schema = TypeVar("Schema", bound=BaseModel)


class Section(BaseModel):
    """A table of a TOML file. A misspelt key is an error, never a default."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def read_text(path: Path, limit: int | None = None) -> str:
    """UTF-8 with or without its mark, and any line ending."""
    try:
        if limit is not None and path.stat().st_size > limit:
            raise AuditError(f"{path}: larger than the limit of {limit:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise AuditError(f"{path}: not UTF-8 text (UTF-16, perhaps); save it as UTF-8") from error
    except OSError as error:
        raise AuditError(f"{path}: {first_line(error)}") from error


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
        raise AuditError(": ".join(filter(None, (str(origin), where, cause)))) from error


def read_toml(path: Path, schema: type[Schema]) -> Schema:
    return parse_toml(read_text(path, MAX_TOML_BYTES), schema, path)


def parse_toml(text: str, schema: type[Schema], origin: object) -> Schema:
    try:
        return validate(schema, tomllib.loads(text, parse_float=Decimal), origin)
    except RecursionError as error:
        raise AuditError(f"{origin}: nested too deeply") from error
    except ValueError as error:
        place = re.search(r"line (\d+)", str(error))
        lines = text.rstrip().split("\n")[: int(place[1]) if place else None]
        tables = [line.strip() for line in lines[:-1] if line.lstrip().startswith("[")]
        where = f"{lines[-1].strip()[:80]!r}" + (f" under {tables[-1]}" if tables else "")
        raise AuditError(f"{origin}: not valid TOML: {error}: {where}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` only if the block finishes."""
    scratch = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield scratch
        scratch.replace(path)
    except OSError as error:
        raise AuditError(f"{path}: cannot write: {first_line(error)}") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_text(text, encoding="utf-8", newline="\n")


def copy_file(source: Path, path: Path) -> None:
    with replacing(path) as scratch:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, scratch)
