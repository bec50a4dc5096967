"""Lets the probe see where a backward pass begins and ends."""

from typing import Any

import torch

from obsrt.agent.probe.base import Probe
from obsrt.base.patches import Patches


def watch_backward(patches: Patches, probe: Probe) -> None:
    """The native probe's wrapper is a built-in function, and so adds no frame to a traceback."""
    autograd: Any = torch.autograd
    patches.set(
        autograd, "_engine_run_backward", probe.around_backward(autograd._engine_run_backward)
    )
