"""Times a sample of ops on their accelerator, with pairs of events that are read later.

It never waits for an event. It touches only a device that holds the op's input, with that device
current: recording from another would create a CUDA context there on the way back.
"""

import contextlib
import ctypes
import functools
import random
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from obsrt.base.device_labels import label
from obsrt.base.faults import pass_on
from obsrt.base.messages import say_once
from obsrt.record.keys import MAX_OPS, Names, OpKey
from obsrt.record.ledger import Ledger

NEVER = 2**62
MAX_PENDING = 64
"""For each device. While so many samples are unfinished, no more are taken."""

_FIRST_GAP = 16
_RELAXED = 2  # cudaStreamCaptureModeRelaxed


class _Sample(NamedTuple):
    key: OpKey
    ordinal: int  # of the device
    start: torch.Event
    end: torch.Event


class DeviceTimer:
    def __init__(self, ledger: Ledger, every: int, on_gpu: Callable[[], None]) -> None:
        self._ledger, self._on_gpu = ledger, on_gpu
        self._every = every
        self._random = random.Random(0)
        self._names = Names(MAX_OPS)
        self._gap = _FIRST_GAP
        self._captures = 0
        self._lock = threading.RLock()
        self._open: dict[int, _Sample] = {}  # by thread
        self._pending: dict[int, deque[_Sample]] = defaultdict(deque)

    def forked(self) -> None:
        """A child has its parent's events, which it must not touch."""
        if self._pending or self._open:
            self._every = 0

    def note_captures(self, change: int) -> None:
        with self._lock:
            self._captures = max(0, self._captures + change)

    def begin(self, op: str, device: torch.device) -> int:
        """Before a sampled op. Returns how many ops from now this thread should sample again."""
        self._on_gpu()
        self._open.pop(threading.get_ident(), None)  # its op raised
        with self.using(device.index) as may:
            if may and self._read(device.index) < MAX_PENDING:
                start, end = take_event(device.index), take_event(device.index)
                key = OpKey(self._names.fold(op), label(device))
                self._open[threading.get_ident()] = _Sample(key, device.index, start, end)
                start.record(torch.accelerator.current_stream(device.index))
        # Gaps are random, so that they cannot keep time with a loop, and start short.
        mean = self._gap = min(self._every, self._gap + self._gap // 4 + 1)
        return self._random.randint(1, 2 * mean - 1) if mean else NEVER

    def end(self) -> None:
        if sample := self._open.pop(threading.get_ident(), None):
            with self.using(sample.ordinal) as may:
                if may:
                    sample.end.record(torch.accelerator.current_stream(sample.ordinal))
                    self._pending[sample.ordinal].append(sample)

    def read_finished(self) -> None:
        for index in [index for index, pending in self._pending.copy().items() if pending]:
            with self.using(index) as may:
                if may:
                    self._read(index)

    def _read(self, index: int) -> int:
        pending = self._pending[index]
        while pending and pending[0].end.query():
            key, _, start, end = pending.popleft()
            self._ledger.device_durations.row(key).observe(max(0, start.elapsed_time(end)) / 1e3)
            spare_events[index] += start, end
        return len(pending)

    @contextlib.contextmanager
    def using(self, index: int) -> Iterator[bool]:
        """Makes the device current, if it may be touched now."""
        if not self._every:
            yield False
            return
        with self._lock, contextlib.ExitStack() as stack:
            try:
                may = not self._captures
                if may:
                    stack.enter_context(torch.accelerator.device_index(index))
                    stack.enter_context(_beside_any_capture())
                    may = not (
                        torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
                    )
            except RuntimeError as error:
                pass_on(error)
                may = False  # a fault of the device, which the program's own op reports
            try:
                yield may
            except Exception as error:
                pass_on(error)
                self._every = 0
                say_once(f"device time is no longer measured: {error!r}")


@functools.cache
def _exchange_capture_mode() -> Callable[[object], int] | None:
    if hasattr(torch, "sim") or not torch.cuda.is_initialized():
        return None
    runtime = ctypes.PyDLL(torch._C.__file__)  # with the libraries that it has loaded
    return getattr(
        runtime, f"{'hip' if torch.version.hip else 'cuda'}ThreadExchangeStreamCaptureMode", None
    )


@contextlib.contextmanager
def _beside_any_capture() -> Iterator[None]:
    """By default, asking about an event breaks any thread's capture, such as one that C++ began."""
    exchange, mode = _exchange_capture_mode(), ctypes.byref(ctypes.c_int(_RELAXED))
    if not exchange:
        yield
        return
    try:
        exchange(mode)
        yield
    finally:
        exchange(mode)


# Events are reused and never destroyed, since destroying one also switches devices.
spare_events: dict[int, list[torch.Event]] = defaultdict(list)


def take_event(index: int) -> torch.Event:
    """Inside `DeviceTimer.using`."""
    spare = spare_events[index]
    return spare.pop() if spare else torch.Event(torch.device(index), enable_timing=True)
