"""What all formats share: a tensor that is still in its file, and bounded reads."""

import contextlib
import ctypes
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from obsrt.base.errors import CheckpointError
from obsrt.base.faults import pass_on
from obsrt.base.text import printable
from obsrt.io import files

MAX_INDEX_BYTES = 100 * 2**20
"""Of a header, an index or a pickle, which are read whole."""

MAX_ENTRIES = 2_000_000
MAX_DEPTH = 100


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: str
    read: Callable[[], torch.Tensor]  # onto the CPU

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def sizes(values: Sequence[Any]) -> tuple[int, ...]:
    if not all(type(each) is int and 0 <= each < 2**63 for each in values):
        raise ValueError("a size or an offset is not a whole number")
    return tuple(values)


def length_of(file: Any) -> int:
    return int(file.seek(0, os.SEEK_END))


def check_within(end: int, length: int) -> None:
    if end > length:
        raise ValueError(f"it is cut short: it has {length:,} bytes, and needs {end:,}")


def read_bytes(file: Any, start: int, count: int) -> torch.Tensor:
    """Straight into the memory of the tensor that will hold them."""
    check_within(start + count, length_of(file))
    data = torch.empty(count, dtype=torch.uint8, device="cpu")
    view = bytes_of(data)
    file.seek(start)
    while view:
        done = file.readinto(view)
        if not done:
            raise ValueError("it is cut short")
        view = view[done:]
    return data


def bytes_of(data: torch.Tensor) -> memoryview:
    """Not through `numpy()`, after which a tensor can never be resized."""
    return memoryview((ctypes.c_char * data.numel()).from_address(data.data_ptr())).cast("B")


def as_bytes(data: torch.Tensor) -> bytes:
    return bytes(bytes_of(data))


def read_index(file: Any) -> bytes:
    if length_of(file) > MAX_INDEX_BYTES:
        raise ValueError(f"its index is over {MAX_INDEX_BYTES // 2**20} MiB")
    file.seek(0)
    return bytes(file.read())


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """A corrupt file can make a parser raise anything."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        pass_on(error)
        raise CheckpointError(f"cannot read {path}: {files.reason(error)}.") from None
    except Exception as error:
        pass_on(error)
        detail = str(error) if type(error) is ValueError else f"it is corrupt ({error!r:.200})"
        raise CheckpointError(printable(f"cannot read {path}: {detail}.")) from error


def beside(index: str, name: str) -> str:
    """The path of a file that an index names."""
    if name.startswith("/") or ".." in name.split("/"):
        raise ValueError(f"it names {name!r:.100}, which is outside its directory")
    return os.path.join(os.path.dirname(index), name)
