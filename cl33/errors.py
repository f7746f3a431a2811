"""The exceptions that carry a meaning. Any other exception is a bug of ours."""


class AuditError(Exception):
    """Something the user can put right. The message is one line: the file, then the cause."""


class IntegrityError(AuditError):
    """A file is not what its manifest, or its format, says it is."""


class Unsupported(AuditError):
    """This model cannot do an optional thing, such as an inner cut."""


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to follow a file name."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
