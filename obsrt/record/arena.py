"""A block of counters that one process writes and another may read. csrc/arena.h writes too.

    regions  where this process has mapped the last three parts. Only this part is not shared.
    header   int64s: bytes of keys in use, counters in use, the picoseconds that the probe adds to
             an op, the round, the turn, the step, and since when a wait for collectives has not
             been booked, by the monotonic clock, or zero
    trace    int64s: the number of the latest request and its steps, those of the latest that was
             begun and that was done, the bytes of events, and the events that found no room
    steps    the number of steps written, and a ring of the latest. A slot's first word is one past
             its step's index, and zero while it is being written. The second is a checksum, since
             Python cannot order its loads, as it would have to on Arm.
    stacks   where the threads are; see stack_buffer.py
    keys     a line of JSON for each row: [its first counter, its table, its key]
    values   int64 counters, each row on cache lines of its own
    events   a line of JSON for each event of a trace

Only the pages in use take memory. It has no name in any file system, so nothing is left behind.
"""

import ctypes
import functools
import json
import mmap
import operator
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from obsrt.base.faults import ignoring
from obsrt.record.regions import CHUNK, Region, map_at

KEY_BYTES = 16 * 2**20
VALUE_BYTES = 64 * 2**20
TRACE_BYTES = 64 * 2**20
STEP_SLOTS, STEP_WORDS = 1024, 104
STACK_BUFFER_PAGE_BYTES = 24 + 2**20
NANOSECONDS = 10**9

# The first counters are spare: for rows that find no room, their number, and the ops among them.
DROPPED_ROWS, OTHER_OPS, _SPARE_WORDS = 24, 32, 64

_KEYS_USED, _VALUES_USED, _OP_COST, _ROUND, _TURN, _STEP, _WAITING_SINCE = range(7)
_TRACE_ASKED, _TRACE_STEPS, _TRACE_BEGUN, _TRACE_DONE, _TRACE_USED, _TRACE_DROPPED = range(8, 14)
_LINE_WORDS, _CHUNK_WORDS = 8, CHUNK // 8
_REGIONS_BYTES, _HEADER_BYTES = 2**16, 128  # the first is a whole page on any processor
_STACK_BUFFER_START = _HEADER_BYTES + 8 * STEP_WORDS * (1 + STEP_SLOTS)
_FIXED_BYTES = -((_STACK_BUFFER_START + 16 + 2 * STACK_BUFFER_PAGE_BYTES) // -CHUNK) * CHUNK
_REGION_BYTES = KEY_BYTES, VALUE_BYTES, TRACE_BYTES


class TraceEvent(NamedTuple):
    thread: int
    kind: str  # step, phase, op, node (of a backward pass), or an activity such as copies or gc
    name: str
    start: int  # in nanoseconds of the host's monotonic clock
    duration: int
    modules: list[str]  # the paths of those that it is in, outermost first
    file: str  # of the nearest frame outside torch and obsrt, or empty
    line: int


class Arena:
    """Its address never changes, and it holds no file descriptor that a program might close."""

    def __init__(self, shared: int | None = None) -> None:
        """A new one, or a view of the one behind the descriptor `shared`."""
        memory = mmap.mmap(-1, _REGIONS_BYTES + _FIXED_BYTES, mmap.MAP_PRIVATE)
        self._regions = (Region * 3).from_buffer(memory)
        self._keys, self._values, self._events = self._regions
        self.address = ctypes.addressof(self._regions)
        fixed = memoryview(memory)[_REGIONS_BYTES:]
        self._header = fixed[:_HEADER_BYTES].cast("q")
        self._steps = fixed[_HEADER_BYTES:_STACK_BUFFER_START].cast("q")
        self.stack_buffer = fixed[_STACK_BUFFER_START:]
        self._views: dict[int, memoryview] = {}  # of the values, by chunk
        # Once the native probe adds rows, under a lock of its own, it adds Python's too.
        self.append: Callable[[bytes, int], int] | None = None
        for region, size in zip(self._regions, _REGION_BYTES, strict=True):
            region.count = size // CHUNK
        self._move_to(shared)
        if shared is None:
            self._header[_VALUES_USED] = _SPARE_WORDS

    def __del__(self) -> None:
        for region in getattr(self, "_regions", ()):
            region.unmap()

    @property
    def op_cost(self) -> float:
        """In seconds."""
        return self._header[_OP_COST] / 1e12

    @op_cost.setter
    def op_cost(self, seconds: float) -> None:
        self._header[_OP_COST] = int(seconds * 1e12)

    @property
    def round(self) -> int:
        return self._header[_ROUND]

    @property
    def turn(self) -> int:
        """Moves on with each round, and at the first copy or sync after work on an accelerator."""
        return self._header[_TURN]

    @property
    def step(self) -> int:
        return self._header[_STEP]

    @property
    def waiting_since(self) -> int:
        return self._header[_WAITING_SINCE]

    @waiting_since.setter
    def waiting_since(self, nanoseconds: int) -> None:
        self._header[_WAITING_SINCE] = nanoseconds

    def begin_turn(self) -> None:
        self._header[_TURN] += 1

    def begin_round(self, ends_step: bool = False) -> None:
        self._header[_STEP] += ends_step
        self._header[_ROUND] += 1
        self._header[_TURN] += 1

    def address_of(self, counter: int) -> int:
        return int(self._values.at(8 * counter))

    def counters(self, first: int, width: int) -> memoryview:
        """Valid for as long as the arena lives."""
        index, inside = divmod(first, _CHUNK_WORDS)
        if index not in self._views:
            chunk = (ctypes.c_char * CHUNK).from_address(self.address_of(first - inside))
            self._views[index] = memoryview(chunk).cast("B").cast("q")
        return self._views[index][inside : inside + width]

    def add_row(self, table: str, key: Any, width: int) -> int:
        """Returns its first counter, which with no room is a spare one. The caller holds a lock."""
        name = json.dumps([table, key])[1:-1].encode()
        if self.append:
            return self.append(name, width)
        first, used = self._header[_VALUES_USED], self._header[_KEYS_USED]
        if first % _CHUNK_WORDS + width > _CHUNK_WORDS:
            first += -first % _CHUNK_WORDS
        line = b"[%d,%s]\n" % (first, name)
        with ignoring(OSError):
            self.address_of(first)
            self._keys.write(used, line)
            self._header[_VALUES_USED] = first + width + -width % _LINE_WORDS
            self._header[_KEYS_USED] = used + len(line)  # last: a reader sees only whole lines
            return first
        self.counters(DROPPED_ROWS, 1)[0] += 1
        return OTHER_OPS if table == "ops" else 0

    def lines_from(self, start: int) -> bytes:
        return bytes(self._keys.read(start, self._header[_KEYS_USED]))

    def steps_from(self, start: int) -> tuple[int, list[list[int]]]:
        """Where to go on next time, and those of the steps that have not been overwritten."""
        written, found = self._steps[0], []
        for index in range(max(start, written - STEP_SLOTS), written):
            at = STEP_WORDS * (1 + index % STEP_SLOTS)
            stamp, *words = self._steps[at : at + STEP_WORDS].tolist()
            if stamp == self._steps[at] == index + 1 == functools.reduce(operator.xor, words) + 1:
                found.append(words[1:])
            elif stamp <= index + 1 and self._steps[0] - index < STEP_SLOTS:  # it is being written
                return index, found
        return written, found

    def ask_for_trace(self, steps: int) -> None:
        """Of the next steps. With 0, ends the one that is being taken."""
        self._header[_TRACE_STEPS] = steps
        self._header[_TRACE_ASKED] += 1

    @property
    def trace_state(self) -> str:
        """`asked`, `begun` or `done`. A process with neither a model nor steps never begins."""
        asked = self._header[_TRACE_ASKED]
        if self._header[_TRACE_DONE] == asked:
            return "done"
        return "begun" if self._header[_TRACE_BEGUN] == asked else "asked"

    def trace_events(self) -> list[TraceEvent]:
        """So far, in the order of their ends. There is room for about 400,000."""
        if self.trace_state == "asked":
            return []
        lines = self._events.read(0, self._header[_TRACE_USED]).splitlines()
        return [TraceEvent(*json.loads(line)) for line in lines]

    @property
    def dropped_events(self) -> int:
        """Those at the end of the trace that found no room."""
        return self._header[_TRACE_DROPPED]

    def renew(self, share: bool) -> int | None:
        """Moves to fresh memory, with the same rows and every counter at zero.

        No other thread may add rows meanwhile, as at a session's start and after a fork. With
        `share`, returns a descriptor for it, which the caller closes.
        """
        header, keys = self._header[:_WAITING_SINCE].tobytes(), self.lines_from(0)

        def move_to(descriptor: int | None) -> None:
            self._move_to(descriptor)
            self._keys.write(0, keys)
            self._header.cast("B")[: len(header)] = header

        move_to(None)  # first, so that whatever fails, a parent's counts are safe
        if not share:
            return None
        descriptor = os.memfd_create("obsrt")
        try:
            os.ftruncate(descriptor, _FIXED_BYTES + sum(_REGION_BYTES))
            move_to(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _move_to(self, descriptor: int | None) -> None:
        map_at(self.address + _REGIONS_BYTES, offset := _FIXED_BYTES, descriptor)
        for region in self._regions:
            region.move_to(descriptor, offset)
            offset += region.count * CHUNK
