"""obsrt's own output, and the rule that a fault in telemetry never ends the program."""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import ParamSpec, TextIO, TypeVar

from obsrt.base.faults import ignoring, pass_on

P = ParamSpec("P")
T = TypeVar("T")

_stream: TextIO | None = None
_said: set[str] = set()


def pin_stream() -> None:
    """Keep to today's stderr, so that a program which captures its own never captures obsrt."""
    global _stream
    _stream = sys.stderr


def say(text: str) -> None:
    stream = _stream or sys.stderr
    with ignoring(OSError, ValueError, AttributeError):  # closed, full or absent
        stream.write(f"obsrt: {text}\n")
        stream.flush()


def say_once(text: str, *, topic: str | None = None) -> None:
    topic = topic or text
    if topic not in _said:
        _said.add(topic)
        say(text)


def harmless(function: Callable[P, T]) -> Callable[P, T | None]:
    """Report each fault once, by where it arose, instead of raising it into the program."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            pass_on(error)
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            text = f"{function.__qualname__} failed, so some figures are missing: {error!r}"
            say_once(text, topic=f"{frame.f_code.co_filename}:{line}")
            return None

    return guarded
