"""Tells the program's own exceptions from obsrt's faults.

They can arise anywhere in obsrt's code: from a signal's handler, or sent by another thread. So
whatever catches an exception on one of the program's threads does it with this module.
"""

import contextlib
import dis
import functools
import itertools
import signal
import traceback
from types import FrameType
from typing import Any


def pass_on(error: BaseException) -> None:
    """Raises an exception that was caught, if it is the program's."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(itertools.starmap(_is_handler, itertools.pairwise(frames))) or _was_sent(error):
        raise error


def _is_handler(caller: FrameType, frame: FrameType) -> bool:
    """It is given the frame that it has interrupted, though it may have deleted that since."""
    if frame.f_globals.get("__name__", "").startswith(("obsrt.", "torch.")):
        return False
    code, values = frame.f_code, frame.f_locals
    for name in code.co_varnames[: code.co_argcount + 1]:
        value = values.get(name)
        if value is caller or (type(value) is tuple and value and value[-1] is caller):
            return True
    return any(code is _code_of(signal.getsignal(each)) for each in signal.valid_signals())


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_sent(error: BaseException) -> bool:
    """`PyThreadState_SetAsyncExc` takes a class, and raises it where no statement does."""
    is_from_c = isinstance(error, MemoryError | StopIteration | SystemExit)
    if error.args or is_from_c or not error.__traceback__:
        return False
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    return "RAISE" not in dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]


class ignoring(contextlib.suppress):  # noqa: N801 (it reads as a function)
    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        if is_ignored := bool(error and super().__exit__(kind, error, trace)):
            pass_on(error)  # type: ignore[arg-type]
        return is_ignored
