"""See and control where every PyTorch op runs."""

import importlib
from typing import TYPE_CHECKING, Any

from obsrt.errors import BuildError, ConfigError, GuardError, ObsrtError, PlacementError
from obsrt.version import __version__

# Loaded on first use, because every pytest run imports this package for its plugin.
if TYPE_CHECKING:
    from obsrt.guards import allow, guard
    from obsrt.placement.policies import policy
    from obsrt.session import Session, current_session, start, step
    from obsrt.snapshot import Snapshot

_HOMES = {
    **dict.fromkeys(["allow", "guard"], "guards"),
    **dict.fromkeys(["Session", "current_session", "start", "step"], "session"),
    "policy": "placement.policies",
    "Snapshot": "snapshot",
}

__all__ = [
    "BuildError",
    "ConfigError",
    "GuardError",
    "ObsrtError",
    "PlacementError",
    "Session",
    "Snapshot",
    "__version__",
    "allow",
    "current_session",
    "guard",
    "policy",
    "start",
    "step",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'obsrt' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"obsrt.{_HOMES[name]}"), name)
    return globals()[name]
