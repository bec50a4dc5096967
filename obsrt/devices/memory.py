"""Memory in use and in all, for the host and each device that the program has started."""

import os
import sys
from collections.abc import Callable, Iterator

from obsrt.messages import harmless
from obsrt.snapshot import MemoryKey

Reading = tuple[MemoryKey, int]


def read_memory(*, accelerators: bool) -> dict[MemoryKey, int]:
    """Asking for `accelerators` imports torch."""
    readings: dict[MemoryKey, int] = {}

    @harmless
    def read_memory_of(source: Callable[[], Iterator[Reading]]) -> None:
        readings.update(source())

    read_memory_of(_host)
    if accelerators:
        read_memory_of(_accelerators)
    return readings


def _host() -> Iterator[Reading]:
    page = os.sysconf("SC_PAGE_SIZE")
    yield MemoryKey("cpu", "total"), os.sysconf("SC_PHYS_PAGES") * page
    if sys.platform == "linux":
        with open("/proc/self/statm") as file:
            yield MemoryKey("cpu", "resident"), int(file.read().split()[1]) * page


def _accelerators() -> Iterator[Reading]:
    import torch

    kind = "sim" if hasattr(torch, "sim") else "cuda"
    runtime = torch.cuda
    # False before the program's own first CUDA call, and in a forked child.
    if not runtime.is_initialized():
        return
    for index in range(runtime.device_count()):
        # The allocator's own books: unlike mem_get_info, they create no context on the device.
        stats = runtime.memory_stats(index)
        device = f"{kind}:{index}"
        yield MemoryKey(device, "allocated"), stats.get("allocated_bytes.all.current", 0)
        yield MemoryKey(device, "reserved"), stats.get("reserved_bytes.all.current", 0)
        yield MemoryKey(device, "total"), runtime.get_device_properties(index).total_memory
