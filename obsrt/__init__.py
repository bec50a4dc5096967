"""See and control where every PyTorch op runs. Importing obsrt does not import torch."""

from obsrt.errors import BuildError, ConfigError, ObsrtError, PlacementError
from obsrt.placement.policies import policy
from obsrt.session import Session, current_session, start, step
from obsrt.snapshot import Snapshot
from obsrt.version import __version__

__all__ = [
    "BuildError",
    "ConfigError",
    "ObsrtError",
    "PlacementError",
    "Session",
    "Snapshot",
    "__version__",
    "current_session",
    "policy",
    "start",
    "step",
]
