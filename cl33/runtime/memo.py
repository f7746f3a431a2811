"""A cache of results and of errors, so that fifty claims do not each repeat a failing load."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from cl33.errors import AuditError

T = TypeVar("T")
_uncached_blocks: list[None] = []


@contextmanager
def uncached() -> Iterator[None]:
    """Inside it, no measurement comes from a cache or goes into one. Models stay loaded."""
    _uncached_blocks.append(None)
    try:
        yield
    finally:
        _uncached_blocks.pop()


def is_caching() -> bool:
    return not _uncached_blocks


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
