"""Executors: they take ops at once, and run them in order on a thread of their own."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from obsrt.agent.events.listeners import listeners
from obsrt.base.errors import ConfigError
from obsrt.base.faults import pass_on
from obsrt.record import sites
from obsrt.runtime.eager import moments, state
from obsrt.runtime.eager.failures import Failure, Outcome, origin_of
from obsrt.runtime.eager.hazards import Access
from obsrt.runtime.eager.modes import current_modes

DEFAULT_CAPACITY = 1024


class Executor:
    """Holds up to `capacity` ops. Queueing another blocks until one has run."""

    def __init__(self, capacity: int = DEFAULT_CAPACITY) -> None:
        if type(capacity) is not int or capacity < 1:
            raise ConfigError(f"an executor's capacity cannot be {capacity!r}: expected 1 or more.")
        self._capacity = capacity
        self.start_afresh()
        state.forked_afresh.add(self)

    def start_afresh(self) -> None:
        self._pool = ThreadPoolExecutor(
            1, "obsrt-executor", setattr, (state.thread, "is_executor", True)
        )
        self._changed = threading.Condition()
        self._queued = self._finished = 0
        self._failure: Failure | None = None

    @property
    def depth(self) -> int:
        """The ops that are queued or running."""
        return self._queued - self._finished

    def wait(self) -> None:
        """Wait for the ops queued so far. Raises the first error, until it is cleared."""
        self._drain()
        if self._failure:
            raise self._failure.error()

    def clear_error(self) -> None:
        """Wait, then forget the error. The handles that it poisoned stay poisoned."""
        self._drain()
        if self._failure:
            self._failure.dismiss()
        self._failure = None

    def _drain(self) -> None:
        with self._changed:
            last = self._queued
            self._changed.wait_for(lambda: self._finished >= last)

    def submit(self, op: str, work: Callable[[], Any], access: Access | None = None) -> Outcome:
        access = access or Access()
        site, ledger, outcome = sites.current_site(), state.placer().ledger, access.outcome
        outcome.op, outcome.site = op, site
        if access.at_once and access.is_healthy():  # poison takes its usual way
            self._complete(outcome, lambda: access.run(work))
            return outcome
        modes, guards = current_modes(), listeners.get() or ()
        asked, moment = time.perf_counter(), time.monotonic_ns()

        def in_callers_modes() -> Any:
            with sites.attributed_to(site), listeners.set(guards), modes.entered():
                results = access.run(work)
            if torch.get_default_dtype() != modes.default_dtype and access.took_default(results):
                raise RuntimeError("the default dtype changed while it was queued. Wait first.")
            moments.mark(results, moment)
            return results

        def run() -> None:
            ledger.queue_waits.row().observe(time.perf_counter() - asked)
            self._complete(outcome, in_callers_modes)
            access.finish()
            ledger.queue_depth.row().add(-1)
            with self._changed:
                self._finished += 1
                self._changed.notify_all()

        with self._changed:
            self._changed.wait_for(lambda: self.depth < self._capacity)
            access.queue(self)
            try:
                self._pool.submit(run)
            except RuntimeError:  # the interpreter is ending
                access.finish()
                raise
            self._queued += 1
            ledger.queue_depth.row().add(+1)
        return outcome

    def _complete(self, outcome: Outcome, work: Callable[[], Any]) -> None:
        try:
            outcome.set_result(work())
        except BaseException as cause:
            if not state.thread.is_executor:
                pass_on(cause)
                if not isinstance(cause, Exception):
                    raise
            failure = origin_of(cause) or Failure(outcome.op, outcome.site, str(cause), cause)
            self._failure = self._failure or failure
            outcome.fail(failure)
