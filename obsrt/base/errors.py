"""The errors that obsrt raises. Each has an entry in docs/errors.md."""


class ObsrtError(RuntimeError):
    """obsrt cannot do what was asked. The message says why, and what to do."""


class PlacementError(ObsrtError):
    """An op's inputs are on different devices, and the policy does not copy them."""


class GuardError(ObsrtError, AssertionError):
    """A guarded block made more copies or syncs than it may."""


class ConfigError(ObsrtError, ValueError):
    """A flag, variable, argument or configuration file is not valid."""


class BuildError(ObsrtError):
    """The native probe or the simulated devices could not be compiled or loaded."""


class OpError(ObsrtError, ValueError, TypeError):
    """An op, attribute, input or buffer is not one that the explicit runtime can take."""


class DeviceError(ObsrtError, ValueError):
    """No device fits a request, or a device cannot do what was asked."""


class ExecutionError(ObsrtError):
    """An op failed on an executor. Its `__cause__` is the op's own error."""


class WorkerError(ObsrtError):
    """A worker did not join its cluster, or has died or stopped answering."""


class GraphError(ObsrtError, ValueError):
    """A graph or a function cannot be built, captured, placed or run."""


class CheckpointError(ObsrtError, ValueError):
    """A checkpoint is missing, cut or corrupt, or lacks the tensor that was asked for."""


# Tracebacks and pickles name each by where a user finds it.
for _error in (ObsrtError, *ObsrtError.__subclasses__()):
    _error.__module__ = "obsrt"
