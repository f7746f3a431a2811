"""Finds the record and the readout inside other people's model code, with no adapter."""

from cl33.errors import AuditError


class Mismatch(AuditError):
    """The script's probe does not read the record as the paper says, by `gap` nats."""

    def __init__(self, cause: str, gap: float) -> None:
        super().__init__(cause)
        self.gap = gap


class Ambiguous(AuditError):
    """The code can be read in more than one way, and an audit does not guess."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"ambiguous: {cause}")
