"""Lets a thread or task hear of its own copies, syncs and steps as they happen."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from obsrt.agent.slow_path import on_slow_path
from obsrt.base.thread_state import TaskValue
from obsrt.record.keys import CopyKey, SyncKey


class Listener(Protocol):
    def heard(self, event: CopyKey | SyncKey) -> None: ...

    def stepped(self) -> None: ...


listeners = TaskValue[tuple[Listener, ...]]()


@contextlib.contextmanager
def listening(*those: Listener) -> Iterator[None]:
    with on_slow_path(), listeners.set(those):
        yield


def tell(event: CopyKey | SyncKey) -> None:
    for listener in listeners.get() or ():
        listener.heard(event)
