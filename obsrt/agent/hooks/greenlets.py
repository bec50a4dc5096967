"""Keeps a greenlet that is suspended inside an op from hiding the ops of its thread's others."""

import sys
import threading
from typing import Any

import torch

from obsrt.agent.probe.keys import OP_KEY
from obsrt.base.patches import never_compiled
from obsrt.record.running import current_watch


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_followed = False
        self.suspended: dict[int, tuple[Any, Any]] = {}  # by greenlet, its probe and its op


_thread = _Thread()


def follow_switches() -> None:
    """On this thread, if the program has greenlets. Its own tracer goes on being called."""
    greenlet: Any = sys.modules.get("greenlet")
    if _thread.is_followed or not hasattr(greenlet, "settrace"):
        return
    _thread.is_followed, earlier, suspended = True, greenlet.gettrace(), _thread.suspended

    @never_compiled
    def switched(event: str, greenlets: tuple[object, object]) -> None:
        watch = current_watch()
        if watch and (op := watch.probe.swap_op(None)):
            suspended[id(greenlets[0])] = watch.probe, op
            torch._C._dispatch_tls_set_dispatch_key_excluded(OP_KEY, False)
        if resumed := suspended.pop(id(greenlets[1]), None):
            resumed[0].swap_op(resumed[1])
            torch._C._dispatch_tls_set_dispatch_key_excluded(OP_KEY, True)
        if earlier:
            earlier(event, greenlets)

    greenlet.settrace(switched)
