"""Tells csrc/frames.h where this interpreter keeps its frames, and checks that it is right.

This module needs neither torch nor the rest of obsrt.
"""

import ctypes
import json
import os
import struct
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple


class Layout(NamedTuple):
    """Offsets in bytes, on a 64-bit platform."""

    thread_frame: int  # in the thread's state
    inner_frame: int  # in what that points to, or -1 if it is the frame already
    previous: int
    code: int
    position: int
    position_bytes: int  # 4 for the index of an instruction, 8 for its address
    locals: int


LAYOUTS = {
    (3, 10): Layout(24, -1, 24, 32, 96, 4, 352),
    (3, 11): Layout(56, 8, 48, 32, 56, 8, 72),
    (3, 12): Layout(56, 0, 8, 0, 56, 8, 72),
    (3, 13): Layout(72, -1, 8, 0, 56, 8, 72),
    (3, 14): Layout(72, -1, 8, 0, 56, 8, 80),
}
_CHECKED_FRAMES = 64


def teach(library: ctypes.PyDLL) -> str | None:
    """Turns the library's reader on, or returns why it cannot be."""
    layout = LAYOUTS.get(sys.version_info[:2])
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "it is free-threaded"
    if layout is None or sys.implementation.name != "cpython" or sys.maxsize < 2**32:
        return "its frames are not known to this obsrt"
    words = (*layout, *_code_offsets())
    offsets = (ctypes.c_int64 * len(words))(*words)
    library.obsrt_copy_through(*(pipe := os.pipe()))
    try:
        if all(_agrees(library, offsets, layout) for _ in "1"):  # from a generator's frame too
            library.obsrt_use_frames(offsets)
            if _describes_this_frame(library):
                return None
    finally:
        library.obsrt_copy_through(-1, -1)
        for end in pipe:
            os.close(end)
    library.obsrt_use_frames(type(offsets)())
    return "its frames are not where they were expected"


def can_read_other_threads(library: ctypes.PyDLL) -> bool:
    """After `teach`. A sandbox may deny the system call that this takes."""
    library.obsrt_try_copying.restype = ctypes.c_bool
    return bool(library.obsrt_try_copying())


def describe_stack(library: ctypes.PyDLL, thread_state: int) -> list[list[Any]]:
    library.obsrt_describe_stack.restype = ctypes.c_char_p
    return list(json.loads(library.obsrt_describe_stack(ctypes.c_uint64(thread_state))))


def own_thread_state() -> int:
    return int(ctypes.PYFUNCTYPE(ctypes.c_uint64)(("PyThreadState_Get", ctypes.pythonapi))())


def _code_offsets() -> tuple[int, ...]:
    """Those that can be found by looking, in the order of `Layout` in csrc/frames.h."""
    marked = (lambda: 0).__code__.replace(co_firstlineno=0x0B5A7, co_name="name")
    memory = ctypes.string_at(id(marked), CodeType.__basicsize__)
    parts = (marked.co_filename, marked.co_name, marked.co_linetable)
    return (
        id(CodeType),
        *(memory.find(struct.pack("P", id(each))) for each in parts),
        memory.find(struct.pack("i", marked.co_firstlineno)),
        CodeType.__basicsize__,
        sys.getsizeof("") - 1,
        sys.getsizeof(chr(0x100) * 2) - 3 * 2,
    )


def _describes_this_frame(library: ctypes.PyDLL) -> bool:
    here = sys._getframe()
    stack, line = describe_stack(library, own_thread_state()), here.f_lineno
    return stack[1:2] == [[here.f_code.co_filename, here.f_code.co_name, line, id(library)]]


def _agrees(library: ctypes.PyDLL, offsets: object, layout: Layout) -> bool:
    words = (ctypes.c_uint64 * (4 * _CHECKED_FRAMES))()
    count = library.obsrt_try_frames(offsets, words, len(words) // 2)
    read = zip(words[0 : 2 * count : 2], words[1 : 2 * count : 2], strict=True)
    # In order, but among others: Python hides the frames that it enters from C with.
    return all(each in read for each in list(_expected(layout))[:_CHECKED_FRAMES])


def _expected(layout: Layout) -> Iterator[tuple[int, int]]:
    """From the caller of `_agrees` outwards, since those frames stand still."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        code, offset = id(frame.f_code), frame.f_lasti
        is_index = layout.position_bytes == 4
        yield code, offset // 2 if is_index else code + CodeType.__basicsize__ + offset
        frame = frame.f_back
