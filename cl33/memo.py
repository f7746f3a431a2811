"""Doing a thing at most once, and only when it is needed: a result, a failure or an import."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from importlib import import_module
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
    """It keeps errors too, so that fifty claims do not each repeat a failing load."""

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


class LazyModule:
    """Imports its module when a public name is read. pytest's search for fixtures does not."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module(self._path), name)
