"""Per-thread values that follow a backward pass onto autograd's device threads."""

import contextlib
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class ThreadValue(Generic[T]):
    """Kept in PyTorch's own thread state, which the autograd engine carries with each task."""

    def __init__(self, key: str) -> None:
        self._key = key

    def get(self) -> T | None:
        from torch import _C

        return _C._get_obj_in_tls(self._key) if _C._is_key_in_tls(self._key) else None

    @contextlib.contextmanager
    def set(self, value: T) -> Iterator[None]:
        from torch import _C

        previous = self.get()
        _C._stash_obj_in_tls(self._key, value)
        try:
            yield
        finally:
            if previous is None:
                _C._remove_obj_from_tls(self._key)
            else:
                _C._stash_obj_in_tls(self._key, previous)
