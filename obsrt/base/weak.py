"""Notes on the program's objects that keep none of them alive."""

import functools
import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakTable(Generic[T]):
    """By identity. Unlike the standard library's, it calls no `__hash__` or `__eq__`, and an
    object's end runs no Python code, in which the exception of a signal's handler would be lost.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, T]] = {}
        self.ids = self._entries.keys()  # for where a call of a method would cost too much

    def __setitem__(self, key: object, value: T) -> None:
        self._entries[id(key)] = (
            weakref.ref(key, functools.partial(self._entries.pop, id(key))),
            value,
        )

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: object) -> T | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def values(self) -> list[T]:
        return [value for _, value in list(self._entries.values())]

    def clear(self) -> None:
        self._entries.clear()
