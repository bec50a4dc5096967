"""See and control where every PyTorch op runs."""

import importlib
from typing import TYPE_CHECKING, Any

from obsrt.errors import (
    BuildError,
    CheckpointError,
    ConfigError,
    DeviceError,
    ExecutionError,
    GraphError,
    GuardError,
    ObsrtError,
    OpError,
    PlacementError,
    WorkerError,
)
from obsrt.version import __version__

# Loaded on first use, because every pytest run imports this package for its plugin.
if TYPE_CHECKING:
    from obsrt.devices.device_name import DeviceName
    from obsrt.eager.context import Context
    from obsrt.eager.custom import CustomDevice
    from obsrt.eager.executor import Executor
    from obsrt.eager.gradients import ForwardAccumulator, GradientTape
    from obsrt.eager.handle import Handle
    from obsrt.eager.logging_device import LoggingDevice
    from obsrt.eager.op import Op
    from obsrt.eager.overrides import GradientRegistry
    from obsrt.eager.parallel_device import ParallelDevice
    from obsrt.graph.builder import Graph
    from obsrt.graph.functions import Function, function
    from obsrt.graph.sessions import GraphSession
    from obsrt.guards import allow, guard
    from obsrt.io.checkpoint import CheckpointReader
    from obsrt.placement.policies import policy
    from obsrt.plugins.loading import load_op_library, load_plugin, loaded_plugins
    from obsrt.session import Session, current_session, start, step
    from obsrt.snapshot import Snapshot

_HOMES = {
    "DeviceName": "devices.device_name",
    "Context": "eager.context",
    "CustomDevice": "eager.custom",
    "Executor": "eager.executor",
    "ForwardAccumulator": "eager.gradients",
    "GradientTape": "eager.gradients",
    "Handle": "eager.handle",
    "LoggingDevice": "eager.logging_device",
    "Op": "eager.op",
    "GradientRegistry": "eager.overrides",
    "ParallelDevice": "eager.parallel_device",
    "Graph": "graph.builder",
    **dict.fromkeys(["Function", "function"], "graph.functions"),
    "GraphSession": "graph.sessions",
    "CheckpointReader": "io.checkpoint",
    **dict.fromkeys(["load_op_library", "load_plugin", "loaded_plugins"], "plugins.loading"),
    **dict.fromkeys(["allow", "guard"], "guards"),
    **dict.fromkeys(["Session", "current_session", "start", "step"], "session"),
    "policy": "placement.policies",
    "Snapshot": "snapshot",
}

__all__ = [
    "BuildError",
    "CheckpointError",
    "CheckpointReader",
    "ConfigError",
    "Context",
    "CustomDevice",
    "DeviceError",
    "DeviceName",
    "ExecutionError",
    "Executor",
    "ForwardAccumulator",
    "Function",
    "GradientRegistry",
    "GradientTape",
    "Graph",
    "GraphError",
    "GraphSession",
    "GuardError",
    "Handle",
    "LoggingDevice",
    "ObsrtError",
    "Op",
    "OpError",
    "ParallelDevice",
    "PlacementError",
    "Session",
    "Snapshot",
    "WorkerError",
    "__version__",
    "allow",
    "current_session",
    "function",
    "guard",
    "load_op_library",
    "load_plugin",
    "loaded_plugins",
    "policy",
    "start",
    "step",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'obsrt' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"obsrt.{_HOMES[name]}"), name)
    return globals()[name]
