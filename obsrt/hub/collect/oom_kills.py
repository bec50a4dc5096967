"""Tells which of a job's processes the kernel has killed for want of memory.

The kernel counts such a kill as it sends the SIGKILL. So the victim is among those that are dying
when the count has risen, and any other kill that it counts is someone else's.
"""

import contextlib
import fcntl
import os
import re
import signal
import struct
import time
from collections.abc import Collection
from pathlib import Path

from obsrt.record.host_memory import host_memory, kills_for_memory
from obsrt.record.keys import KillKey, MemoryKey

MEASURE_SECONDS = 1.0

_EXITING = 0x4  # among a task's flags
# A pidfd's PIDFD_GET_INFO, which tells an exit code from Linux 6.15 on.
_GET_INFO, _INFO_EXIT, _INFO = 0xC040FF0B, 0x8, struct.Struct("=Q52xi")


class _Process:
    def __init__(self, pid: int) -> None:
        self.pid, self.is_spared = pid, False
        self.last: KillKey | None = None
        self._handle: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._handle = os.pidfd_open(pid)

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)

    def is_killed(self) -> bool | None:
        """Whether SIGKILL is ending it or has ended it. None if it is gone, and left no word."""
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{self.pid}/status").read_bytes()
            fields = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()
            pending = re.findall(rb"(?:Sig|Shd)Pnd:\s*(\w+)", status)
            if any(int(each, 16) >> (signal.SIGKILL - 1) & 1 for each in pending):
                return True
            is_ending = int(fields[6]) & _EXITING or fields[0] in b"ZX"
            return bool(is_ending) and fields[49:50] == [b"%d" % signal.SIGKILL]
        with contextlib.suppress(OSError, TypeError):
            answer = fcntl.ioctl(self._handle, _GET_INFO, _INFO.pack(_INFO_EXIT, 0))  # type: ignore[arg-type]
            known, code = _INFO.unpack(answer)
            return code == signal.SIGKILL if known & _INFO_EXIT else None
        return None


class OomKills:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root, self._measured = root, 0.0
        self._explained = self._count()
        self._processes: dict[int, _Process] = {}
        self._victims: dict[int, KillKey] = {}

    def _count(self) -> int:
        return kills_for_memory(os.getpid(), self._root)

    def follow(self, pid: int) -> None:
        if pid not in self._processes:
            self._measure(self._processes.setdefault(pid, _Process(pid)))

    def spare(self, pid: int) -> None:
        """It has said that it is ending."""
        if pid in self._processes:
            self._processes[pid].is_spared = True

    def look(self) -> None:
        """Often, so that few others end between a kill and the next look."""
        if (new := self._count() - self._explained) > 0:
            self._explained += new
            self._victims.update(self._dying()[:new])
        if time.monotonic() > self._measured + MEASURE_SECONDS:
            self._measured = time.monotonic()
            for each in self._processes.values():
                self._measure(each)

    def among(self, dead: Collection[int]) -> dict[int, KillKey]:
        """What was last known of the victims. All of the dead are then forgotten."""
        self.look()
        for pid in self._processes.keys() & set(dead):
            self._processes.pop(pid).close()
        return {pid: self._victims.pop(pid) for pid in dead if pid in self._victims}

    def _dying(self) -> list[tuple[int, KillKey]]:
        """The kernel takes the largest, so only that is suspected without proof."""
        known = [(each, each.last) for each in self._processes.values() if each.last]
        known.sort(key=lambda pair: -pair[1].resident)
        suspects = (
            (each.pid, last, each.is_killed())
            for each, last in known
            if not (each.is_spared or each.pid in self._victims)
        )
        return [
            (pid, last)
            for pid, last, is_killed in suspects
            if is_killed or (is_killed is None and pid == known[0][0].pid)
        ]

    def _measure(self, process: _Process) -> None:
        readings = host_memory(process.pid, self._root)
        key, resident = next(readings)
        if key.state == "resident":
            last = process.last
            limit = last.limit if last else dict(readings)[MemoryKey("cpu", "total")]
            process.last = KillKey("cpu", resident, limit)
