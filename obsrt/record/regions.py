"""The parts of an arena that are mapped as they fill, so that they take little address space.

agent/probe/csrc/arena.cpp does the same.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from typing import Any

from obsrt.base import shared_layout
from obsrt.base.shared_layout import CHUNK

_FIXED, _MAY_MOVE = 0x10, 1
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def _checked(address: int) -> int:
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def map_at(address: int | None, size: int, descriptor: int | None, offset: int = 0) -> int:
    """Of a file, or with none of fresh private memory."""
    flags = (_PRIVATE if descriptor is None else mmap.MAP_SHARED) | (_FIXED if address else 0)
    source = (-1, 0) if descriptor is None else (descriptor, offset)
    return _checked(_libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, *source))


class Region(shared_layout.Region):  # type: ignore[misc]
    def move_to(self, descriptor: int | None, offset: int) -> None:
        """What is mapped keeps its address."""
        for index, chunk in enumerate(self.chunks):
            if chunk or not index:
                self.chunks[index] = map_at(chunk, CHUNK, descriptor, offset + index * CHUNK)
        self.is_shared = descriptor is not None

    def unmap(self, munmap: Any = _libc.munmap, size: int = CHUNK) -> None:
        """It may be called while Python clears this module."""
        for chunk in filter(None, self.chunks):
            munmap(chunk, size)

    def at(self, offset: int) -> int:
        """Its address. Past the end, or with no address space left, an `OSError`."""
        index, inside = divmod(offset, CHUNK)
        if index >= self.count:
            raise OSError("the arena is full")
        if not self.chunks[index]:
            if self.is_shared:  # with a size of zero, mremap maps the same file once more
                pair = _checked(_libc.mremap(self.at((index - 1) * CHUNK), 0, 2 * CHUNK, _MAY_MOVE))
            else:
                pair = map_at(None, 2 * CHUNK, None)
            _libc.munmap(pair, CHUNK)
            self.chunks[index] = pair + CHUNK
        return int(self.chunks[index] + inside)

    def read(self, start: int, end: int) -> bytes:
        return b"".join(ctypes.string_at(self.at(a), b - a) for a, b in _pieces(start, end))

    def write(self, start: int, content: bytes) -> None:
        for a, b in _pieces(start, start + len(content)):
            ctypes.memmove(self.at(a), content[a - start : b - start], b - a)


def _pieces(start: int, end: int) -> Iterator[tuple[int, int]]:
    while start < end:
        yield start, (start := min(end, start + CHUNK - start % CHUNK))
