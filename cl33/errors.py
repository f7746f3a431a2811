"""The exceptions that carry a meaning, and safe text for messages. Any other is a bug of ours."""

import re
from typing import Any

ADAPTER_HELP = "write an adapter (docs/adapters.md)"


class AuditError(Exception):
    """Something the user can put right. The message is one line: the file, then the cause."""


class IntegrityError(AuditError):
    """A file is malformed, or does not fit the bundle's other files."""


class ManifestMismatch(AuditError):
    """A file is missing, or its bytes are not the ones that the manifest lists."""


class ScriptFault(AuditError):
    """A release's own script crashes, skips rows, or prints another figure than it computes."""


class Unbound(AuditError):
    """Our path through other people's code was not found or not proved.

    `mismatch` is set if that is because the code does not do what the paper says, by so much.
    """

    def __init__(self, name: str, error: Exception, mismatch: Any = None) -> None:
        kind = "" if isinstance(error, AuditError) else f"{type(error).__name__}: "
        cure = f"run cl33 doctor, or {ADAPTER_HELP}"
        super().__init__(f"{name}: cannot bind: {kind}{first_line(error)}; {cure}")
        self.mismatch = mismatch


class Unsupported(AuditError):
    """This model or this run cannot do an optional thing, such as an inner cut."""


class NoRecord(Unsupported):
    """The model emits no operators, so no claim about them applies to it."""


class UnmetAssumption(AuditError):
    """The model's output is not a function of one row's ids, so no figure of it can be judged."""


def escaped(text: str) -> str:
    """Shows a file name's bytes that are not UTF-8 as escapes, so that the text can be encoded."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:x}", text)


def visible(text: str) -> str:
    """Escapes what could drive a terminal or a CI runner: control characters, and a leading ::."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return re.sub(r"^( *):(?=:)", r"\1\\x3a", text)


def first_line(error: BaseException) -> str:
    """Returns a library's exception in a form that is short enough to follow a file name."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
