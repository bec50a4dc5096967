"""Figures that have to be fetched rather than counted: GPU memory, and finished device timings.

The hub cannot ask for them, so a thread writes them down. It starts with the first use of a GPU,
so a program that has none gets no thread.
"""

import _thread
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from obsrt.agent.devices.memory import gpus_in_use
from obsrt.agent.probe.base import Probe
from obsrt.base.messages import harmless
from obsrt.base.patches import Patches, never_compiled
from obsrt.record.ledger import Ledger

REFRESH_SECONDS = 2.0


class Gauges:
    def __init__(self, ledger: Ledger, keeps_fresh: bool) -> None:
        self._ledger, self._keeps_fresh = ledger, keeps_fresh
        self.readers: list[Callable[[], None]] = [self._read_memory]
        self.forked()

    def forked(self) -> None:
        self._running = threading.Lock()
        self._stopped = threading.Event()

    @harmless
    def start(self) -> None:
        if self._keeps_fresh and not self._stopped.is_set() and self._running.acquire(False):
            # Unknown to `threading`, so that a program which joins all its threads does not wait.
            _thread.start_new_thread(self._run, ())

    def stop(self) -> None:
        self._stopped.set()
        self._running.acquire(timeout=REFRESH_SECONDS)

    def keep_peaks(self, patches: Patches, probe: Probe) -> None:
        """Reads the allocator's peak before the program resets it."""
        read = probe.guest(self._read_memory)

        def keeping(reset: Any) -> Any:
            @functools.wraps(reset)
            def keep_and_reset(*args: Any) -> None:
                read()
                probe.read_levels()
                reset(*args)
                probe.read_levels()

            return never_compiled(keep_and_reset)

        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            if reset := vars(torch._C).get(name):
                patches.set(torch._C, name, keeping(reset))

    def refresh(self) -> None:
        for read in self.readers:
            harmless(read)()

    def _run(self) -> None:
        pause = 0.1
        while not self._stopped.wait(pause):
            self.refresh()
            pause = REFRESH_SECONDS
        self._running.release()

    def _read_memory(self) -> None:
        for gpu, readings in gpus_in_use():
            self._ledger.gpus.row(gpu).set(1)
            for key, value in readings:
                row = self._ledger.memory.row(key)
                # The program may reset the allocator's peak.
                (row.raise_to if key.state == "peak" else row.set)(value)
