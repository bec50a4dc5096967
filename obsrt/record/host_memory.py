"""A process's memory and its limits, as the kernel tells them."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from obsrt.base.cgroups import cgroups
from obsrt.base.faults import ignoring
from obsrt.record.keys import MemoryKey

Reading = tuple[MemoryKey, int]


class _Hierarchy(NamedTuple):
    limit: str
    held: tuple[str, ...]  # the lines of memory.stat that, unlike cached files, cannot be dropped
    events: str  # the file that counts kills


_HIERARCHIES = {
    2: _Hierarchy("memory.max", ("anon", "shmem"), "memory.events"),
    1: _Hierarchy("memory.limit_in_bytes", ("total_rss", "total_shmem"), "memory.oom_control"),
}


def host_memory(pid: int, root: Path = Path("/")) -> Iterator[Reading]:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with ignoring(OSError, KeyError):  # it may have ended
        status = _figures(root / f"proc/{pid}/status")
        yield MemoryKey("cpu", "resident"), status["VmRSS"] * 1024
        yield MemoryKey("cpu", "peak"), status["VmHWM"] * 1024
        limit, group, held = min(_limits(pid, root), default=(total, root, ()))
        if limit < total:
            total, stat = limit, _figures(group / "memory.stat")
            yield MemoryKey("cpu", "cgroup"), sum(stat.get(name, 0) for name in held)
    yield MemoryKey("cpu", "total"), total


def kills_for_memory(pid: int, root: Path = Path("/")) -> int:
    """How many the kernel has made in this process's cgroup, or else on the host."""
    own = (group / _HIERARCHIES[version].events for version, group in cgroups(pid, "memory", root))
    for path in itertools.chain(own, [root / "proc/vmstat"]):
        with ignoring(OSError, KeyError):
            return _figures(path)["oom_kill"]
    return 0


def _figures(path: Path) -> dict[str, int]:
    return {k.decode(): int(v) for k, v in re.findall(rb"(?m)^(\w+):?\s+(\d+)", path.read_bytes())}


def _limits(pid: int, root: Path) -> Iterator[tuple[int, Path, tuple[str, ...]]]:
    for version, group in cgroups(pid, "memory", root):
        kind = _HIERARCHIES[version]
        with ignoring(OSError, ValueError):  # absent, or "max"
            yield int((group / kind.limit).read_text()), group, kind.held
