"""Per-thread values that follow a backward pass onto autograd's device threads."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Generic, TypeVar

T = TypeVar("T")


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def backward_callers() -> dict[int, FrameType]:
    """On one of autograd's threads: the threads that wait in `backward()`, and where."""
    import torch

    if torch._C._current_graph_task_id() == -1:
        return {}
    if any(map(_runs_backward, stack(sys._getframe(1)))):  # the caller runs the CPU's part itself
        return {}
    return {thread: f for thread, f in sys._current_frames().items() if _runs_backward(f)}


def _runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


class ThreadValue(Generic[T]):
    """Not kept in PyTorch's own thread state, whose Python interface crashes in torch 2.11."""

    def __init__(self) -> None:
        self._by_thread: dict[int, T] = {}

    def get(self) -> T | None:
        """This thread's value. In a backward pass, its caller's, unless several callers differ."""
        if not self._by_thread:
            return None
        own = self._by_thread.get(threading.get_ident())
        if own is not None:
            return own
        values = {self._by_thread.get(thread) for thread in backward_callers()}
        return values.pop() if len(values) == 1 else None

    @contextlib.contextmanager
    def set(self, value: T) -> Iterator[None]:
        thread = threading.get_ident()
        previous = self._by_thread.get(thread)
        self._by_thread[thread] = value
        try:
            yield
        finally:
            if previous is None:
                self._by_thread.pop(thread, None)
            else:
                self._by_thread[thread] = previous
