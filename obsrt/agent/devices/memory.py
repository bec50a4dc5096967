"""Memory in use and in all, for each GPU that the program has started."""

from collections.abc import Iterator

from obsrt.record.host_memory import Reading
from obsrt.record.keys import Gpu, MemoryKey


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
