"""Holds requests until the job ends. The port closes with the job, too soon for a later poll."""

import threading
import time

HOLD_SECONDS = 20
DELIVERY_SECONDS = 2
MAX_WAITING = 8  # so that scrapes always find a connection


class FinalPoll:
    def __init__(self) -> None:
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._waiting: set[threading.Thread] = set()

    def wait(self) -> bool:
        """On a request's own thread. Whether the job has ended."""
        thread = threading.current_thread()
        with self._lock:
            if len(self._waiting) >= MAX_WAITING:
                return False
            self._waiting.add(thread)
        self._ended.wait(HOLD_SECONDS)
        with self._lock:
            if not (ended := self._ended.is_set()):
                self._waiting.remove(thread)
        return ended

    def deliver(self) -> None:
        """Returns once those who wait have their answers."""
        with self._lock:
            self._ended.set()
            waiting = list(self._waiting)
        deadline = time.monotonic() + DELIVERY_SECONDS
        for thread in waiting:
            thread.join(max(0, deadline - time.monotonic()))
