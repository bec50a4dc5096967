"""Where a process's threads are, as csrc/stack_dumper.cpp writes it on the arena's stack buffer.

    header   int64s: the number of the latest request, and the pages written
    2 pages  int64s: the request that it answers, its time, the bytes in use; then a line of JSON
             for each thread

The pages take turns, so a process that is stopped while it writes one leaves the other whole.
"""

import json
import struct
from typing import Any, NamedTuple

from obsrt.record.arena import NANOSECONDS, STACK_BUFFER_PAGE_BYTES, Arena
from obsrt.record.keys import Site

GAP = Site("")
"""In place of the middle of a deep stack."""

_ASKED, _WRITTEN = range(2)
_HEADER_BYTES, _PAGE_HEADER = 16, struct.Struct("qqq")
_TRIES = 3


class Thread(NamedTuple):
    role: str  # main, autograd or other
    phase: str
    activity: str
    is_marked: bool  # inside obsrt.step()
    op: str  # the one that is running, if any
    last_ops: tuple[str, ...]  # oldest first
    frames: tuple[Site, ...]  # outermost first; none if they could not be read


class StackDump(NamedTuple):
    threads: tuple[Thread, ...]  # the main one first
    at: float  # by the host's monotonic clock
    answers: int


def ask(arena: Arena) -> int:
    """For a new page within a tenth of a second. Its `answers` is at least the result."""
    header = arena.stack_buffer[:_HEADER_BYTES].cast("q")
    header[_ASKED] += 1
    return header[_ASKED]


def read(arena: Arena) -> StackDump | None:
    """The latest page, if there is one."""
    header = arena.stack_buffer[:_HEADER_BYTES].cast("q")
    for _ in range(_TRIES):
        if not (written := header[_WRITTEN]):
            break
        page = arena.stack_buffer[_HEADER_BYTES + written % 2 * STACK_BUFFER_PAGE_BYTES :]
        answers, at, used = _PAGE_HEADER.unpack_from(page)
        text = bytes(page[_PAGE_HEADER.size : _PAGE_HEADER.size + used])
        if header[_WRITTEN] == written:
            threads = tuple(_thread(json.loads(line)) for line in text.splitlines())
            return StackDump(threads, at / NANOSECONDS, answers)
    return None


def _thread(fields: list[Any]) -> Thread:
    *work, last_ops, innermost_first = fields
    frames: list[Site] = []
    for frame in map(Site._make, ([*each, None] for each in innermost_first)):
        # What lies beyond starts the process, or is left over from the one that forked it.
        if frame.function == "_bootstrap" and frame.file.endswith("/multiprocessing/process.py"):
            break
        frames.append(frame)
    return Thread._make([*work, tuple(last_ops), tuple(reversed(frames))])
