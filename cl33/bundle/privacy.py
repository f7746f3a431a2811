"""Removes local folders from reports, because a path can reveal a user's name."""

import json
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote, quote_plus

from cl33.errors import escaped

_SLASH = r"(?:\\+/?|/|%2F|%5C)"
# Anybody's home folder, such as the author's in a checkpoint's config. Its path is absolute.
_ANY_HOME = (
    rf"(?<![\w.-])(?:[a-z](?::|%3A))?(?:{_SLASH}[\w.-]+){{0,8}}?"
    rf"{_SLASH}(?:home|Users){_SLASH}(?:(?!{_SLASH})[^\s\"'])+"
)


def without_folders(value: Any, names: Mapping[Any, str] | None = None) -> Any:
    """Returns a text, or JSON data, with every spelling of a local folder replaced.

    A home folder becomes "~", the current folder "." and the temporary folder "…". `names` gives
    more paths with what to show for each: `{Path("/data/run"): "run"}` turns "/data/run/lm.pt"
    into "run/lm.pt". A key that is None is skipped. Bytes that are not UTF-8 come out escaped.
    """
    home = Path.home()
    shown = {Path(tempfile.gettempdir()): "…", Path.cwd(): ".", home: "~"}
    shown |= {Path(path).absolute(): name for path, name in (names or {}).items() if path}
    shown = {path.resolve(): name for path, name in shown.items()} | shown
    # Replacing a folder above the homes would leave the users' names behind.
    folders = [path for path in shown if path.name and path not in home.parents]
    folders.sort(key=lambda path: -len(path.parts))
    pattern = re.compile("|".join([*map(_spellings, folders), f"({_ANY_HOME})"]), re.IGNORECASE)
    replacements = [*(shown[folder] for folder in folders), "~"]

    def cleaned(text: str) -> str:
        return escaped(pattern.sub(lambda found: replacements[(found.lastindex or 0) - 1], text))

    return with_each_text(value, cleaned)


def with_each_text(value: Any, change: Callable[[str], str]) -> Any:
    """Applies `change` to a text, or to every text and key in JSON data."""
    if isinstance(value, dict):
        return dict(with_each_text([*value.items()], change))
    if isinstance(value, list | tuple):
        return [with_each_text(one, change) for one in value]
    return change(value) if isinstance(value, str) else value


def _spellings(folder: PurePath) -> str:
    """Returns a regex group for the folder with either slash, escaped or URL-quoted."""

    def part(name: str) -> str:
        raw = name.encode(errors="surrogateescape")
        forms = {name, escaped(name), quote(raw), quote_plus(raw)}
        forms |= {json.dumps(name)[1:-1], ascii(name)[1:-1]}
        return f"(?:{'|'.join(map(re.escape, sorted(forms)))})"

    # A folder as short as /tmp is also the end of other paths, such as /var/tmp.
    start = r"(?<![\w.~…-])" if len(folder.parts) == 2 else ""
    parts = _SLASH.join(map(part, (folder.drive, *folder.parts[1:])))
    return rf"({start}{parts}(?![\w-]|\.\w))"
