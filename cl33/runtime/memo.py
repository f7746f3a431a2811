"""Remembers results, and failures too: fifty claims should not each wait for the same failure."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cl33.errors import AuditError

T = TypeVar("T")


class Memo(dict[Hashable, Any]):
    """A value that is an exception is raised to whoever asks for it."""

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self:
            try:
                self[key] = make()
            except AuditError as error:
                self[key] = error
        if self.failed(key):
            raise self[key]
        made: T = self[key]
        return made

    def failed(self, key: Hashable) -> bool:
        return isinstance(self.get(key), Exception)
