"""Replacing attributes of other modules for a while."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_INHERITED = object()


class Patches:
    """A set of replaced attributes that can be put back."""

    def __init__(self) -> None:
        self._applied: list[tuple[object, str, object, object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        self._applied.append((owner, name, vars(owner).get(name, _INHERITED), value))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self._applied:
            owner, name, previous, value = self._applied.pop()
            if vars(owner).get(name) is not value:
                continue  # someone has wrapped it since, and taking ours out would drop theirs
            if previous is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)


def never_compiled(function: F) -> F:
    """Keep torch.compile from capturing a callback that runs in the middle of an op."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
