"""Decides which files of a folder count, for a manifest or as a checkpoint's neighbours."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePath

from cl33.bundle.files import SCRATCH_PREFIX

# Caches, backups and other files that tools create. They are never part of a bundle or corpus.
_LITTER = re.compile(
    rf"""
      \.git.* | \.cache | __pycache__ | \.(pytest|mypy|ruff)_cache | \.venv | \.ipynb_checkpoints
    | \.DS_Store | \._.* | __MACOSX | \.Trash.*                # macOS, and Linux desktops
    | (?i: Thumbs\.db | desktop\.ini | \$RECYCLE\.BIN )        # Windows
    | .*:Zone\.Identifier                                      # a Windows download, seen from WSL
    | .*~ | \..*\.sw[a-p] | \.\#.* | \#.*\# | ~\$.*            # editors' backups and locks
    | {SCRATCH_PREFIX}.*                                       # our own temporary files
    """,
    re.VERBOSE | re.DOTALL,
)
# How each kind of report starts: JSON, Markdown, the page, and pytest's JUnit file.
_REPORT = re.compile(
    rb"""
      \{\s*"format":\ \d+,\s*"(summary":\ \[|bundle":\ \{)
    | \#\#\ Claim\ audit\ of\x20
    | <!doctype\ html>.*<title>Claim\ audit\ of\x20
    | <\?xml[^>]*>\s*<testsuites[^>]*>\s*<testsuite\ name="pytest"
    """,
    re.VERBOSE | re.DOTALL,
)


def is_report(path: Path) -> bool:
    """Whether this file is an audit's report, which a manifest never lists."""
    # A model card may open with a pasted report, and code must be listed whatever it looks like.
    if path.stem.upper() == "README" or path.suffix == ".py" or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return bool(_REPORT.match(file.read(1024)))
    return False


def is_litter(name: str) -> bool:
    """Takes the name of one file or folder, not a path."""
    return bool(_LITTER.fullmatch(name))


def is_hidden(path: str | PurePath) -> bool:
    """Whether any part of this relative path is litter or starts with a dot."""
    return any(part.startswith(".") or is_litter(part) for part in PurePath(path).parts)


def files_in(folder: Path) -> list[str]:
    """Returns the sorted relative names of all files but litter. Links to files count as files."""
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not is_litter(name)]
        names += [Path(parent, name).relative_to(folder) for name in files if not is_litter(name)]
    return sorted(name.as_posix() for name in names)


def beside(file: Path, pattern: str) -> list[Path]:
    """Returns the other visible files in this file's folder whose names match the pattern."""
    matches = (path for path in sorted(file.parent.glob(pattern)) if path.name != file.name)
    return [path for path in matches if path.is_file() and not is_hidden(path.name)]
