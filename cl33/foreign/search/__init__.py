"""Finds the record and the readout inside other people's model code, with no adapter."""

from typing import Any

from cl33.errors import AuditError


class Unbound(AuditError):
    """The search failed. `findings` holds its partial results, for `cl33 doctor`."""

    def __init__(self, message: str, findings: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.findings = findings or {}


class Ambiguous(AuditError):
    """The code can be read in more than one way, and an audit does not guess."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"ambiguous: {cause}")
