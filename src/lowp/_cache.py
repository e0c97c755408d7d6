"""The one kind of bounded cache in memory.

It has no lock, so neither a fork nor a signal handler can find one held. Threads that miss together each compute a
value, and all go on with the first that was stored.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class Cache(dict[Key, Item]):
    """It keeps the last `limit` items that it was given. `newest` has them too, for those that are found by trial."""

    __slots__ = ("_limit", "newest")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.newest: tuple[Item, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self._limit,)

    def fetch(self, key: Key, make: Callable[[], Item]) -> Item:
        item = self.get(key)
        return self.keep(key, make()) if item is None else item

    def keep(self, key: Key, item: Item) -> Item:
        """Gives what `key` now has, which is an earlier item if there is one."""
        item = self.setdefault(key, item)
        for old in list(self.copy())[: -self._limit]:
            self.pop(old, None)
        self.newest = tuple(self.copy().values())[::-1]
        return item

    def add(self, item: Item) -> Item:
        return self.keep(id(item), item)  # type: ignore[arg-type]
