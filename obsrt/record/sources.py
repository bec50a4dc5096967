"""The text of source files as it was when the session began.

A file that has changed since is quoted from the copy that was kept, or else not at all: its line
numbers may no longer be those of the running code.
"""

import linecache
import math
import os
import stat
import tokenize

from obsrt.base.faults import pass_on

began = math.inf
_kept: dict[str, list[str]] = {}


def begin(now: float, script: str) -> None:
    """`now` is in seconds since 1970."""
    global began
    began = now
    # An earlier session's modules may have been reloaded since, but its script cannot have been.
    for path in [each for each in list(_kept) if each != _absolute(script)]:
        _kept.pop(path, None)
    keep(script)


def _absolute(file: str) -> str:
    try:
        return os.path.abspath(file)
    except OSError as error:  # the working directory is gone
        pass_on(error)
        return file


def keep(file: str) -> list[str] | None:
    """Its lines, or None if there is no such file."""
    try:
        path = _absolute(file)
        if path not in _kept:
            _kept[path] = _read(path)
        return _kept[path]
    except (OSError, ValueError) as error:
        pass_on(error)
        return None


def _read(path: str) -> list[str]:
    if not stat.S_ISREG(os.stat(path).st_mode):  # reading a pipe would take the program's input
        return []
    try:
        with tokenize.open(path) as file:
            lines = file.readlines()
            # Not the time of modification, which a copy or a move may bring along.
            return lines if os.fstat(file.fileno()).st_ctime <= began else []
    except (SyntaxError, UnicodeError) as error:
        pass_on(error)
        return []


def lines_of(file: str) -> list[str]:
    lines = keep(file)
    return linecache.getlines(file) if lines is None else lines  # such as a notebook's cell


def line(file: str, number: int) -> str:
    lines = lines_of(file)
    return lines[number - 1].strip() if 0 < number <= len(lines) else ""
