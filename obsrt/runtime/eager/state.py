"""What each thread or asyncio task has open: device scopes, executors, tapes and accumulators."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from obsrt.agent.placement.placer import Placer
from obsrt.base.thread_state import TaskStack, block
from obsrt.record.ledger import nobodys_ledger
from obsrt.record.running import current_session

P = ParamSpec("P")
R = TypeVar("R")


class _Thread(threading.local):
    scopes = TaskStack[tuple[Any, Any]]()  # (context, device name)
    executors = TaskStack[tuple[Any, Any]]()  # (context, executor or None)
    tapes = TaskStack[Any]()

    def __init__(self) -> None:
        self.is_executor = False
        self.unqueued: list[Any] = []  # while there is any, this thread's ops are not queued


thread = _Thread()

detours: list[None] = []
"""An entry for everything open on any thread. While it is empty, ops may take their quick path."""


forked_afresh = weakref.WeakSet[Any]()
"""Those whose `start_afresh` gives a forked child threads and locks of its own."""


def _after_fork() -> None:
    for each in forked_afresh:
        each.start_afresh()


os.register_at_fork(after_in_child=_after_fork)


@block
def opened(stack: TaskStack[Any], item: Any) -> Iterator[None]:
    detours.append(None)
    try:
        with stack.push(item):
            yield
    finally:
        detours.pop()


def unscoped(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps the runtime's own torch calls from being sent to the custom device in scope."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not detours:
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


_unwatched = Placer(nobodys_ledger, "explicit")


def placer() -> Placer:
    """The session's placer. With no session, one that counts for nobody."""
    session = current_session()
    return (session and session.placer) or _unwatched


@contextlib.contextmanager
def unqueued(reason: object) -> Iterator[None]:
    """Makes this thread's ops run at once, inside another op or a forward accumulator."""
    thread.unqueued.append(reason)
    try:
        yield
    finally:
        thread.unqueued.pop()
