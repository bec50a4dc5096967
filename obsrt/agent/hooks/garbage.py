"""Lets the probe time Python's garbage collections."""

import contextlib
import gc
from collections.abc import Iterator

from obsrt.agent.probe.base import Probe


@contextlib.contextmanager
def watching_collections(probe: Probe) -> Iterator[None]:
    callback = probe.marks.collection
    gc.callbacks += filter(None, [callback])
    try:
        yield
    finally:
        gc.callbacks[:] = [each for each in gc.callbacks if each is not callback]
