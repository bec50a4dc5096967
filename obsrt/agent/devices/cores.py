"""How many cores this process can use, and whether more threads than that want them."""

import math
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from obsrt.base.cgroups import cgroups
from obsrt.base.faults import ignoring, pass_on

_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
_LOOK_EVERY_SECONDS = 0.1


class Crowd(NamedTuple):
    threads: int
    processes: int
    cores: int


def usable_cores(root: Path = Path("/")) -> int:
    """By its affinity and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0))
    with ignoring(OSError):
        for version, group in cgroups(os.getpid(), "cpu", root):
            with ignoring(OSError, ValueError):  # absent, or "max"
                text = " ".join((group / name).read_text() for name in _QUOTA_FILES[version])
                quota, period = map(int, text.split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def _stat(pid: str) -> list[bytes]:
    """The state, the parent, and so on. Empty if it has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError as error:
        pass_on(error)
        return []


def _likeness(pid: str) -> object:
    try:
        command = re.sub(rb"\d+", b"", Path(f"/proc/{pid}/cmdline").read_bytes())
        return command, os.sched_getaffinity(int(pid))
    except OSError as error:
        pass_on(error)
        return None


class Cores:
    """Its siblings, as in a pool or a launcher's ranks, run the same command on the same cores."""

    def __init__(self) -> None:
        self.pid, self._cores = os.getpid(), usable_cores()
        own, parent = str(self.pid), [b"%d" % os.getppid()]
        children = (x for x in os.listdir("/proc") if x.isdecimal() and _stat(x)[1:2] == parent)
        self._siblings = [x for x in children if x != own and _likeness(x) == _likeness(own)]
        self._running, self._looked = 0, -math.inf

    def may_be_crowded(self, threads: int) -> bool:
        return threads * (1 + len(self._siblings)) > self._cores

    def crowd(self, threads: int) -> Crowd | None:
        """Idle siblings do not count."""
        if not self.may_be_crowded(threads):
            return None
        if (now := time.monotonic()) - self._looked > _LOOK_EVERY_SECONDS:
            self._running = sum(_stat(each)[:1] == [b"R"] for each in self._siblings)
            self._looked = now
        processes = 1 + self._running
        return Crowd(threads, processes, self._cores) if threads * processes > self._cores else None
