"""Takes a trace: asks the host's processes for their next steps, and waits for those that begin."""

import sys
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from obsrt.base.text import size
from obsrt.hub.collect.process_states import in_order
from obsrt.hub.collect.processes import Living
from obsrt.hub.serve.endpoint import DeclinedError
from obsrt.record.arena import NANOSECONDS
from obsrt.views import trace

TRACE_PATH = "/trace"
MAX_STEPS = 100
MAX_SECONDS = 600
MAX_EVENT_BYTES = 128 * 2**20
"""Of the answer. The traced processes have equal shares."""
BEGIN_SECONDS = 3.0
"""For a process that has made no step. It may be a launcher or a loader's worker."""

_POLL_SECONDS = 0.02
_LEAD_SECONDS = 86_400  # a step may have begun before the request, and Perfetto drops times below 0


class Tracer:
    def __init__(self, living: Callable[[], list[Living]], probe: str, anatomy: str) -> None:
        self._living, self._probe, self._anatomy = living, probe, anatomy
        self._taking, self._closed = threading.Lock(), threading.Event()

    def close(self) -> None:
        """A trace under way is answered with what it has."""
        self._closed.set()

    def take(self, asked: Any, is_wanted: Callable[[], bool]) -> bytes:
        steps, seconds = _count(asked, "steps", MAX_STEPS), _count(asked, "timeout", MAX_SECONDS)
        if self._anatomy == "off":  # at once, since its steps would be waited for
            why = "The job runs with --anatomy off, so it cannot trace."
            raise DeclinedError(HTTPStatus.CONFLICT, why)
        if not self._taking.acquire(blocking=False):
            raise DeclinedError(HTTPStatus.CONFLICT, "Another trace is being taken of this job.")
        processes = []
        try:
            processes = in_order(self._living())
            origin = time.monotonic_ns() - _LEAD_SECONDS * NANOSECONDS
            for process in processes:
                process.arena.ask_for_trace(steps)
            waited = self._wait(processes, seconds, is_wanted)
            return self._document(processes, origin, waited)
        finally:
            for process in processes:  # last, since a new request hides the events
                process.arena.ask_for_trace(0)
            self._taking.release()

    def _wait(self, processes: list[Living], seconds: int, is_wanted: Callable[[], bool]) -> float:
        """Returns how long that took."""
        started, patience = time.monotonic(), float(seconds)

        def is_due(process: Living) -> bool:
            state = process.arena.trace_state
            may_begin = waited < (patience if _has_stepped(process) else BEGIN_SECONDS)
            return (state == "begun" or (state == "asked" and may_begin)) and process.is_alive()

        while True:
            is_over = self._closed.wait(_POLL_SECONDS)
            waited = time.monotonic() - started
            if any(each.arena.trace_state == "done" for each in processes):
                # That shows how long steps take, so one that has stopped making them is given up.
                patience = min(patience, max(2 * waited, BEGIN_SECONDS))
            if not is_wanted():
                raise DeclinedError(HTTPStatus.REQUEST_TIMEOUT, "The client has hung up.")
            if is_over or waited >= seconds or not any(map(is_due, processes)):
                return waited

    def _document(self, processes: list[Living], origin: int, waited: float) -> bytes:
        states = [(each, each.arena.trace_state) for each in processes]
        share = MAX_EVENT_BYTES // max(1, sum(state != "asked" for _, state in states))
        parts: list[trace.Process] = []
        traced, notes = [], []
        for process, state in states:
            name = f"rank {process.rank}" if process.rank else "process"
            who = f"{name} (pid {process.pid})"
            events = process.arena.trace_events() if state != "asked" else []
            if events:
                parts.append(trace.process(process.pid, name, len(parts), events, origin, share))
                steps = sum(event.kind == "step" for event in events)
                traced.append({"name": who, "steps": steps, "events": len(events)})
                if not parts[-1].is_whole:
                    notes.append(f"{who} is cut off at {size(share)}. Ask for fewer steps.")
                if dropped := process.arena.dropped_events:
                    notes.append(
                        f"{who} had no room for its last {dropped:,} events. Ask for fewer steps."
                    )
            if state != "done" and (events or _has_stepped(process)):
                what = "finished" if events else "begun"
                when = "when it ended" if self._has_ended(process) else f"after {waited:.0f} s"
                notes.append(f"{who} had not {what} its trace {when}.")
        if not parts:
            raise DeclinedError(HTTPStatus.CONFLICT, self._why_nothing(processes, waited))
        return trace.document(parts, {"processes": traced, "notes": notes})

    def _has_ended(self, process: Living) -> bool:
        return self._closed.is_set() or not process.is_alive()

    def _why_nothing(self, processes: list[Living], waited: float) -> str:
        if self._probe == "python":
            return "The job runs on the Python probe, which cannot trace. See `obsrt doctor`."
        if processes and all(map(self._has_ended, processes)):
            return "The job ended before anything was traced."
        if any(map(_has_stepped, processes)):
            return (
                f"The job has made steps, but none was traced in {waited:.0f} s. "
                "If they are that slow, give a longer --timeout."
            )
        return (
            f"The job has made no step, and no model's work was seen in {waited:.0f} s. "
            "Ask again once it is at work, or mark its steps with obsrt.step()."
        )


def _has_stepped(process: Living) -> bool:
    written, _ = process.arena.steps_from(sys.maxsize)
    return written > 0


def _count(asked: Any, name: str, most: int) -> int:
    value = asked.get(name) if isinstance(asked, dict) else None
    if type(value) is not int or not 1 <= value <= most:
        why = f"{name} must be a whole number from 1 to {most}."
        raise DeclinedError(HTTPStatus.BAD_REQUEST, why)
    return value
