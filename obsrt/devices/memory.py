"""Memory in use and in all, for the host and each device that the program has started."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from obsrt.base.faults import ignoring
from obsrt.devices.cgroups import cgroups
from obsrt.record.keys import Gpu, MemoryKey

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


def gpu_label(index: int) -> str:
    import torch

    return f"{'sim' if hasattr(torch, 'sim') else 'cuda'}:{index}"


def gpu_at(index: int) -> tuple[Gpu, int]:
    """With its capacity."""
    import torch

    facts, device = torch.cuda.get_device_properties(index), gpu_label(index)
    kind = "SIM" if device.startswith("sim") else "GPU"
    return Gpu(device, f"{kind}-{facts.uuid}", facts.name), facts.total_memory


def gpus_in_use() -> Iterator[tuple[Gpu, list[Reading]]]:
    """Those on which this process has ever held memory."""
    import torch

    runtime = torch.cuda
    # False before the program's own first CUDA call, and in a forked child.
    if not runtime.is_initialized():
        return
    for index in range(runtime.device_count()):
        # The allocator's own books: unlike mem_get_info, they create no context on the device.
        stats = runtime.memory_stats_as_nested_dict(index)
        allocated, reserved = (stats[f"{x}_bytes"]["all"] for x in ("allocated", "reserved"))
        if not reserved["peak"]:
            continue
        gpu, capacity = gpu_at(index)
        device = gpu.device
        yield (
            gpu,
            [
                (MemoryKey(device, "allocated"), allocated["current"]),
                (MemoryKey(device, "reserved"), reserved["current"]),
                (MemoryKey(device, "peak"), allocated["peak"]),
                (MemoryKey(device, "total"), capacity),
            ],
        )
