"""A cache of results and of errors, so that fifty claims do not each repeat a failing load."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cl33.errors import AuditError

T = TypeVar("T")


class Memo(dict[Hashable, Any]):
    """Reading a cached exception with `once` raises it."""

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
