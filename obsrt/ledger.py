"""Counts for what is rarer than an op: copies, syncs, placement and steps.

Both probes and the placer write here, so they cannot disagree about any of it.
"""

import bisect
import copy
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from obsrt.snapshot import (
    MAX_FUNCTIONS,
    MAX_SITE_ROWS,
    OTHER,
    OTHER_SITE,
    CopyKey,
    FileKey,
    FunctionKey,
    Histogram,
    HostOpKey,
    OpKey,
    PassKey,
    PlacementKey,
    Route,
    SignKey,
    Site,
    SyncKey,
    Tally,
)

Key = TypeVar("Key")

# Re-entrant, because a signal handler or a finalizer may run an op while it is held.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire,
    after_in_parent=_lock.release,
    after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
)


class Durations:
    """A histogram that is being filled."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._seconds = 0.0

    def observe(self, seconds: float) -> None:
        bucket = bisect.bisect_left(self._bounds, seconds)
        with _lock:
            self._counts[bucket] += 1
            self._seconds += seconds

    def read(self) -> Histogram:
        with _lock:
            return Histogram(self._bounds, tuple(self._counts), self._seconds)


class DurationsBy(Generic[Key]):
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._rows: dict[Key, Durations] = {}

    def row(self, key: Key) -> Durations:
        return self._rows.get(key) or self._rows.setdefault(key, Durations(self._bounds))

    def read(self) -> dict[Key, Histogram]:
        return {key: row.read() for key, row in self._rows.copy().items()}


class Tallies(Generic[Key]):
    """Tallies by key. Once there are `capacity`, new keys are folded, and still counted."""

    def __init__(self, fold: Callable[[Key], Key], capacity: int = MAX_SITE_ROWS) -> None:
        self._fold = fold
        self._capacity = capacity
        self._rows: dict[Key, Tally] = {}

    def row(self, key: Key) -> Tally:
        with _lock:
            if key not in self._rows and len(self._rows) >= self._capacity:
                key = self._fold(key)
            return self._rows.get(key) or self._rows.setdefault(key, Tally())

    def read(self) -> dict[Key, Tally]:
        with _lock:
            return {key: copy.copy(row) for key, row in self._rows.copy().items() if row.calls}


def _without_op_and_site(key: Any) -> Any:
    return key._replace(op=OTHER, site=OTHER_SITE)


def _without_site(key: Any) -> Any:
    return key._replace(site=OTHER_SITE)


def _as_other(key: Any) -> Any:
    return key._replace(**{key._fields[0]: OTHER})


class Ledger:
    """Each table has the name of the snapshot's field that it fills."""

    def __init__(self, buckets: tuple[float, ...], step_buckets: tuple[float, ...]) -> None:
        self.copies = Tallies[CopyKey](_without_site)
        self.copy_durations = DurationsBy[Route](buckets)
        self.syncs = Tallies[SyncKey](_without_op_and_site)
        self.warnings = Tallies[PlacementKey](_without_op_and_site)
        self.errors = Tallies[PlacementKey](_without_op_and_site)
        self.signs = Tallies[SignKey](_without_site)
        self.slow_host_ops = Tallies[HostOpKey](_without_op_and_site)
        self.data_waits = Tallies[Site](lambda site: OTHER_SITE)
        self.cache_hits = Tallies[FunctionKey](_as_other, MAX_FUNCTIONS - 1)
        self.traces = Tallies[FunctionKey](_as_other, MAX_FUNCTIONS - 1)
        self.jit_compiles = Tallies[FunctionKey](_as_other, MAX_FUNCTIONS - 1)
        self.passes = Tallies[PassKey](_as_other)
        self.file_bytes = Tallies[FileKey](_as_other)
        self.file_durations = DurationsBy[FileKey](buckets)
        self.regions = DurationsBy[OpKey](buckets)
        self.device_durations = DurationsBy[OpKey](buckets)
        self.steps = Durations(step_buckets)
        self.queue_waits = Durations(buckets)
        self.queue_depth = 0
        self.steps_ended = 0
        self.round = 0

    def tables(self) -> dict[str, Any]:
        tables = vars(self).items()
        return {k: v.read() for k, v in tables if isinstance(v, Tallies | DurationsBy)}

    def count(self, row: Tally, nbytes: int = 0, seconds: float = 0.0) -> None:
        with _lock:
            row.calls += 1
            row.bytes += nbytes
            row.seconds += seconds
            row.rounds += row.last_round != self.round
            row.last_round = self.round

    def change_queue_depth(self, change: int) -> None:
        with _lock:
            self.queue_depth += change

    def end_step(self, seconds: float | None) -> None:
        with _lock:
            self.steps_ended += 1
            self.round += 1
        if seconds is not None:
            self.steps.observe(seconds)
