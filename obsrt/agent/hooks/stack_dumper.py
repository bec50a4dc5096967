"""Keeps the probe's stack dumper, which writes down the threads' stacks, running across forks."""

import contextlib
import functools
import multiprocessing.util
import os
import sys
from collections.abc import Iterator

from obsrt.agent.probe.base import Probe
from obsrt.record.arena import Arena


@contextlib.contextmanager
def dumping_stacks(probe: Probe, arena: Arena) -> Iterator[None]:
    _resume_after_forks(probe)
    probe.dump_stacks(arena)
    try:
        yield
    finally:
        probe.dump_stacks(None)


@functools.cache
def _resume_after_forks(probe: Probe) -> None:
    """Any other child gets its dumper with its first op, as it may need to have one thread."""
    multiprocessing.util.register_after_fork(probe, type(probe).resume_stack_dumper)
    if sys.version_info < (3, 13):  # later ones would warn that the process forks with threads
        os.register_at_fork(after_in_parent=probe.resume_stack_dumper)
