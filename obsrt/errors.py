"""The errors that obsrt raises. Each has an entry in docs/errors.md."""


class ObsrtError(RuntimeError):
    """obsrt cannot do what was asked. The message says why, and what to do."""

    __module__ = "obsrt"


class PlacementError(ObsrtError):
    """An op's inputs are on different devices, and the policy does not copy them."""

    __module__ = "obsrt"


class GuardError(ObsrtError, AssertionError):
    """A guarded block made more copies or syncs than it may."""

    __module__ = "obsrt"


class ConfigError(ObsrtError, ValueError):
    """A flag, variable, argument or configuration file is not valid."""

    __module__ = "obsrt"


class BuildError(ObsrtError):
    """The native probe or the simulated devices could not be compiled or loaded."""

    __module__ = "obsrt"
