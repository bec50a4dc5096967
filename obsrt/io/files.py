"""Writing a file whole or not at all."""

import os
from pathlib import Path

from obsrt.base.errors import ConfigError
from obsrt.base.text import scheme_of


def check_writable(setting: str, path: str) -> None:
    """Fail now rather than when the run is over."""
    directory = os.path.dirname(path)
    if os.path.isdir(path):
        raise ConfigError(f"{setting} cannot be {path}: that is a directory.")
    if not os.path.isdir(directory):
        raise ConfigError(f"{setting} cannot be {path}: there is no directory {directory}.")
    if not os.access(path if _is_special(path) else directory, os.W_OK):
        raise ConfigError(f"{setting} cannot be {path}: it is not writable.")


def reason(error: OSError) -> str:
    """Not every filesystem fills in `strerror`."""
    return error.strerror or f"{type(error).__name__}: {error}"


def write_atomically(path: str, content: bytes) -> None:
    """A URI is written in one piece, and is as atomic as its filesystem makes that."""
    if scheme_of(path):
        from obsrt.io import filesystems

        return filesystems.write(path, content)
    if _is_special(path):  # such as /dev/stdout, which must not be replaced
        with open(path, "ab") as file:
            file.write(content)
        return None
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        partial.write_bytes(content)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def is_replaceable(path: str) -> bool:
    """Whether a second write takes the place of the first, at once and at no cost."""
    return not (scheme_of(path) or _is_special(path))


def _is_special(path: str) -> bool:
    return path in ("/dev/stdout", "/dev/stderr") or (
        os.path.exists(path) and not os.path.isfile(path)
    )
