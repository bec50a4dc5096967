"""Memory in use and in all, for the host and each device that the program has started."""

import contextlib
import os
from collections.abc import Iterator

from obsrt.snapshot import Gpu, MemoryKey

Reading = tuple[MemoryKey, int]


def host_memory(pid: int) -> Iterator[Reading]:
    page = os.sysconf("SC_PAGE_SIZE")
    yield MemoryKey("cpu", "total"), os.sysconf("SC_PHYS_PAGES") * page
    with contextlib.suppress(OSError), open(f"/proc/{pid}/statm") as file:  # it may have ended
        yield MemoryKey("cpu", "resident"), int(file.read().split()[1]) * page


def gpus_in_use() -> Iterator[tuple[Gpu, list[Reading]]]:
    """Those on which this process has ever held memory."""
    import torch

    is_simulated, runtime = hasattr(torch, "sim"), torch.cuda
    # False before the program's own first CUDA call, and in a forked child.
    if not runtime.is_initialized():
        return
    for index in range(runtime.device_count()):
        # The allocator's own books: unlike mem_get_info, they create no context on the device.
        stats = runtime.memory_stats(index)
        if not stats.get("reserved_bytes.all.peak"):
            continue
        facts, device = (
            runtime.get_device_properties(index),
            f"{'sim' if is_simulated else 'cuda'}:{index}",
        )
        yield (
            Gpu(device, f"{'SIM' if is_simulated else 'GPU'}-{facts.uuid}", facts.name),
            [
                (MemoryKey(device, "allocated"), stats["allocated_bytes.all.current"]),
                (MemoryKey(device, "reserved"), stats["reserved_bytes.all.current"]),
                (MemoryKey(device, "total"), facts.total_memory),
            ],
        )
