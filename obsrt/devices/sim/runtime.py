"""`torch.sim`: the module through which PyTorch and programs manage the simulated GPUs."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

Device = torch.device | str | int | None

_CYCLES_PER_SECOND = 1e9

_native: ctypes.CDLL
_count = 0


def connect(native: ctypes.CDLL, count: int) -> None:
    global _native, _count
    _native, _count = native, count


def _index(device: Device) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= _count:
        raise RuntimeError(
            f"CUDA error: invalid device ordinal. There is no GPU {index}: "
            f"obsrt simulates {_count}."
        )
    return current_device() if index is None or index < 0 else index


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return _count


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: Device) -> None:
    torch.accelerator.set_device_index(_index(device))


class device:  # noqa: N801 (as torch.cuda.device)
    """Makes a device the current one inside the block."""

    def __init__(self, device: Device) -> None:
        self.idx = _index(device)

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self.prev_idx)


def synchronize(device: Device = None) -> None:
    torch.accelerator.synchronize(_index(device))


def _sleep(cycles: int) -> None:
    """Keep the current device busy, without blocking the host. Its clock is 1 GHz."""
    _native.obsrt_sim_occupy(current_device(), ctypes.c_double(cycles / _CYCLES_PER_SECOND))


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


@dataclass(frozen=True)
class Properties:
    total_memory: int
    name: str = "obsrt simulated GPU"


def get_device_properties(device: Device = None) -> Properties:
    return Properties(torch.accelerator.get_memory_info(_index(device))[1])


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(_index(device))


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(_index(device))


# The devices draw from the CPU's generator, so that a seeded run matches the CPU's.


def manual_seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    torch.set_rng_state(new_state)
