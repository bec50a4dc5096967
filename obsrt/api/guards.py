"""Guards: blocks of code that must not copy between devices or wait for one."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from obsrt.agent.events.listeners import listeners, listening
from obsrt.api.session import borrowed
from obsrt.base.errors import ConfigError, GuardError
from obsrt.base.guard_outcomes import Outcome, observers
from obsrt.base.messages import say_once
from obsrt.base.thread_state import Block, block
from obsrt.record import sites
from obsrt.record.keys import MAX_SITE_ROWS, OTHER_SITE, CopyKey, SyncKey

_MAX_LISTED = 20


class Guard(Block):
    """What `obsrt.guard` returns. It can be entered again, and by many threads or tasks at once."""

    def __init__(self, copies: int | None, syncs: int | None, warmup: int) -> None:
        for name, value in (("copies", copies), ("syncs", syncs), ("warmup", warmup)):
            if not (value is None and name != "warmup") and (type(value) is not int or value < 0):
                raise ConfigError(f"guard's {name} cannot be {value!r}: expected 0 or more.")
        self._limits = {CopyKey: ("copies", copies), SyncKey: ("syncs", syncs)}
        self.warmup = warmup  # the steps that are left of it
        self._open: dict[_Entry, contextlib.ExitStack] = {}

    def __enter__(self) -> None:
        import torch  # noqa: F401 (a session adds its simulated GPUs once it is imported)

        entry = _Entry(self)
        with contextlib.ExitStack() as stack:
            stack.enter_context(borrowed())
            stack.enter_context(listening(*(listeners.get() or ()), entry))
            self._open[entry] = stack.pop_all()

    def __exit__(self, failure: object, *details: Any) -> None:
        __tracebackhide__ = True  # pytest then points at the test
        entries, own = list(self._open), listeners.get() or ()
        # None is this task's if it is closing a generator that another task started.
        entry = ([each for each in entries if each in own] or entries)[-1]
        self._open.pop(entry).close()
        if not entry.has_stepped:
            entry.stepped()
        if failure is not None:
            return
        outcome = entry.outcome()
        if outcome is Outcome.NO_GPU:
            say_once(f"a guard {outcome.value}")
        for observer in observers:
            observer(self, outcome)
        if message := self._breaches(entry.events):
            raise GuardError(message)

    def _breaches(self, events: Counter[CopyKey | SyncKey]) -> str:
        heads, lines = [], []
        for kind, (name, limit) in self._limits.items():
            counted = [(key, calls) for key, calls in events.most_common() if type(key) is kind]
            counted = [(key, calls) for key, calls in counted if not sites.is_allowed(key.site)]
            calls = sum(calls for _, calls in counted)
            if limit is None or calls <= limit:
                continue
            heads.append(f"{name}: {calls:,}, where the guard allows {limit:,}")
            for key, calls in counted[:_MAX_LISTED]:
                lines += [
                    f"{calls:,} x {_name(key)}",
                    *(f"  {x}" for x in sites.describe(key.site)),
                ]
        footer = "To let one through, use obsrt.allow() or end its line with: # obsrt: allow"
        return "\n  ".join(["; ".join(heads), *lines, footer]) if heads else ""


def _name(key: CopyKey | SyncKey) -> str:
    if isinstance(key, CopyKey):
        return f"copy from {key.src} to {key.dst} ({key.cause})"
    return f"sync with {key.device} in {key.op}"


class _Entry:
    """One entry into a guard."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self.events: Counter[CopyKey | SyncKey] = Counter()
        self.has_stepped = self._has_checked_a_step = False

    def heard(self, event: CopyKey | SyncKey) -> None:
        if not self._guard.warmup:
            if event not in self.events and len(self.events) >= MAX_SITE_ROWS:
                event = event._replace(site=OTHER_SITE)
            self.events[event] += 1

    def stepped(self) -> None:
        self.has_stepped = True
        self._has_checked_a_step = not self._guard.warmup
        self._guard.warmup = max(0, self._guard.warmup - 1)

    def outcome(self) -> Outcome:
        import torch

        if self.events:
            return Outcome.CHECKED
        # A CUDA build names its accelerator even with no GPU. Unlike `is_available`, counting
        # them does not start CUDA, after which the program could not fork.
        if not torch.accelerator.device_count():
            return Outcome.NO_GPU
        return Outcome.CHECKED if self._has_checked_a_step else Outcome.WARMING_UP


class _Allowed:
    """Stands in for the enclosing guards: they hear of steps, and of nothing else."""

    def __init__(self) -> None:
        self._enclosing = listeners.get() or ()

    def heard(self, event: CopyKey | SyncKey) -> None:
        pass

    def stepped(self) -> None:
        for listener in self._enclosing:
            listener.stepped()


def guard(*, copies: int | None = None, syncs: int | None = None, warmup: int = 0) -> Guard:
    """Raise `GuardError` at the end of the block if this thread or task copied or synced too often.

    A limit that is left out is not checked; with both left out, both are 0. The first `warmup`
    steps are skipped, and a block with no step inside counts as one. Also works as a decorator.
    """
    return Guard(0, 0, warmup) if copies is None and syncs is None else Guard(copies, syncs, warmup)


@block
def allow() -> Iterator[None]:
    """Let the block's copies and syncs through the guards around it. They are still counted."""
    with listening(_Allowed()):
        yield
