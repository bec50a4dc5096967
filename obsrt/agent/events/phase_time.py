"""Times the phases of a sampled step on its accelerator, with events that are read later."""

import itertools
import threading
from collections import deque
from typing import NamedTuple

import torch

from obsrt.agent.events.device_time import DeviceTimer, spare_events, take_event
from obsrt.base.device_labels import label
from obsrt.record.keys import PHASES, DeviceTimeKey
from obsrt.record.ledger import Ledger

_MAX_UNREAD = 16  # steps


class _Mark(NamedTuple):
    phase: int  # that ends here
    event: torch.Event
    is_behind: bool


class _Step(threading.local):
    device = 0
    marks: list[_Mark] | None = None


class PhaseTimer:
    def __init__(self, ledger: Ledger, timer: DeviceTimer) -> None:
        self._ledger, self._timer = ledger, timer
        self._step = _Step()
        self._unread: deque[tuple[int, list[_Mark]]] = deque()

    def mark(self, phase: int, device: int, ends_step: bool) -> None:
        """At the end of a phase, or with -1 at the beginning of a step."""
        step = self._step
        if phase < 0:
            self._drop()
            self.read_finished()
            step.device, step.marks = device, [] if len(self._unread) < _MAX_UNREAD else None
        if step.marks is None:
            return
        marks = step.marks
        with self._timer.using(step.device) as may:
            if not may:
                self._drop()
                return
            stream, event = torch.accelerator.current_stream(step.device), take_event(step.device)
            marks.append(_Mark(phase, event, not stream.query()))
            event.record(stream)
        if ends_step:
            self._unread.append((step.device, marks))
            step.marks = None

    def _drop(self) -> None:
        spare_events[self._step.device] += (each.event for each in self._step.marks or ())
        self._step.marks = None

    def read_finished(self) -> None:
        while self._unread and self._read_oldest(self._unread[0][0]):
            pass

    def _read_oldest(self, index: int) -> bool:
        with self._timer.using(index) as may:  # which also keeps other readers out
            if not (may and self._unread and self._unread[0][0] == index):
                return False
            if not all(each.event.query() for each in self._unread[0][1]):
                return False
            marks, device = self._unread.popleft()[1], label(torch.device(index))
            for start, end in itertools.pairwise(marks):
                row = self._ledger.device_times.row(
                    DeviceTimeKey(PHASES[end.phase], device, end.is_behind)
                )
                row.add(max(0, start.event.elapsed_time(end.event)) / 1e3)
            self._ledger.device_steps.row().add()
            spare_events[index] += (each.event for each in marks)
            return True
        return False
