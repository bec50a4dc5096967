"""See and control where every PyTorch op runs.

PYTEST_DONT_REWRITE: `obsrt run -m pytest` imports it before pytest could, which would warn.
"""

import importlib
from typing import TYPE_CHECKING, Any

from obsrt.base.errors import (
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
from obsrt.base.version import __version__

# Loaded on first use, because every pytest run imports this package for its plugin.
if TYPE_CHECKING:
    from obsrt.agent.devices.device_name import DeviceName
    from obsrt.agent.placement.policies import policy
    from obsrt.api.guards import allow, guard
    from obsrt.api.marks import step
    from obsrt.api.session import Session, start
    from obsrt.cli.magic import load_ipython_extension as load_ipython_extension
    from obsrt.io.plugins.loading import load_op_library, load_plugin, loaded_plugins
    from obsrt.record.running import current_session
    from obsrt.record.snapshot import Snapshot
    from obsrt.runtime.checkpoint import CheckpointReader
    from obsrt.runtime.eager.context import Context
    from obsrt.runtime.eager.custom import CustomDevice
    from obsrt.runtime.eager.executor import Executor
    from obsrt.runtime.eager.gradients import ForwardAccumulator, GradientTape
    from obsrt.runtime.eager.handle import Handle
    from obsrt.runtime.eager.logging_device import LoggingDevice
    from obsrt.runtime.eager.op import Op
    from obsrt.runtime.eager.overrides import GradientRegistry
    from obsrt.runtime.eager.parallel_device import ParallelDevice
    from obsrt.runtime.graph.builder import Graph
    from obsrt.runtime.graph.functions import Function, function
    from obsrt.runtime.graph.sessions import GraphSession

_HOMES = {
    "DeviceName": "agent.devices.device_name",
    "Context": "runtime.eager.context",
    "CustomDevice": "runtime.eager.custom",
    "Executor": "runtime.eager.executor",
    "ForwardAccumulator": "runtime.eager.gradients",
    "GradientTape": "runtime.eager.gradients",
    "Handle": "runtime.eager.handle",
    "LoggingDevice": "runtime.eager.logging_device",
    "Op": "runtime.eager.op",
    "GradientRegistry": "runtime.eager.overrides",
    "ParallelDevice": "runtime.eager.parallel_device",
    "Graph": "runtime.graph.builder",
    **dict.fromkeys(["Function", "function"], "runtime.graph.functions"),
    "GraphSession": "runtime.graph.sessions",
    "CheckpointReader": "runtime.checkpoint",
    **dict.fromkeys(["load_op_library", "load_plugin", "loaded_plugins"], "io.plugins.loading"),
    **dict.fromkeys(["allow", "guard"], "api.guards"),
    **dict.fromkeys(["Session", "start"], "api.session"),
    "step": "api.marks",
    "current_session": "record.running",
    "load_ipython_extension": "cli.magic",  # not in __all__, since it needs IPython
    "policy": "agent.placement.policies",
    "Snapshot": "record.snapshot",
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
