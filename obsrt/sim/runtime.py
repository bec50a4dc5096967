"""`torch.sim`: what PyTorch asks of a custom backend. For the rest it is `torch.cuda`."""

from typing import Any

import torch


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed: int) -> None:
    """For `torch.manual_seed`. With the CPU seeded first, the devices share its numbers."""
    torch.default_generator.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(torch.cuda, name)
