"""The command that repeats a run. It has every option that decides a result, and no output."""

import re
import shlex
from pathlib import Path

import pytest

from cl33 import paths

_PATHS = ("ledger", "adapter", "wikitext", "peer", "baseline")
_FLAGS = ("trust_code", "studies", "witness", "slow_controls", "bits_per_byte", "exhaustive")


def repeat_command(config: pytest.Config, bundle_name: str) -> str:
    option, here = config.option, config.invocation_params.dir

    def path(typed: object) -> str:
        return _quoted_path(str(typed), here)

    ours, theirs = [], []
    for word in config.args:
        name, separator, test = word.partition("::")
        if (place := (here / name).resolve()).is_relative_to(claims := paths.CLAIMS.resolve()):
            ours.append(Path("claims", place.relative_to(claims)).as_posix() + separator + test)
        else:
            theirs.append(path(name) + (separator and shlex.quote(separator + test)))
    words = ["cl33 audit" if ours else "pytest -p cl33.audit.plugin"]
    words += [] if ours == ["claims"] else map(shlex.quote, ours)
    words += [*theirs, "--bundle", path(option.bundle or bundle_name)]
    for name in _PATHS:
        words += [f"--{name}", path(value)] if (value := getattr(option, name)) else []
    flags = (name for name in (*_FLAGS, "strict", "quick") if getattr(option, name))
    words += [f"--{name.replace('_', '-')}" for name in flags]
    settings = {"--batch-rows": [option.batch_rows], "-k": [option.keyword]}
    settings |= {"-m": [option.markexpr], "--device": option.device, "--deselect": option.deselect}
    for flag, values in settings.items():
        words += [f"{flag} {shlex.quote(str(value))}" for value in values or () if value]
    words += [f"--ignore {path(value)}" for value in option.ignore or ()]
    return " ".join(words)


def _quoted_path(typed: str, here: Path) -> str:
    """An absolute path can hold a user's name, so it is given from here or from the home folder.

    Of a path that lies under neither, only the last part is kept.
    """
    path = Path(typed).expanduser() if re.match(r"~[/\\]", typed) else Path(typed)
    if not path.is_absolute():
        return shlex.quote(typed)
    if path.is_relative_to(here) and not Path.home().is_relative_to(here):
        return shlex.quote(path.relative_to(here).as_posix())
    if path.is_relative_to(Path.home()):
        return "~/" + shlex.quote(path.relative_to(Path.home()).as_posix())
    return shlex.quote(f"…/{path.name}")
