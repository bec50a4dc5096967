"""Announces the endpoint in a directory that Prometheus's file discovery reads."""

import contextlib
import fcntl
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from obsrt.base.messages import say
from obsrt.base.settings import Settings


@contextlib.contextmanager
def announced(directory: str, url: str) -> Iterator[None]:
    scheme, _, target = url.partition("://")
    host, _, port = target.rpartition(":")
    if host in ("0.0.0.0", "[::]"):
        target = f"{socket.gethostname()}:{port}"
    content = json.dumps([{"targets": [target], "labels": {"__scheme__": scheme}}])
    path = Path(directory, f"{_prefix()}{os.urandom(6).hex()}.json")
    draft = path.with_suffix(".tmp")
    with contextlib.ExitStack() as cleanup:
        try:
            _make(path.parent)
            _sweep(path.parent)
            file = cleanup.enter_context(open(draft, "xb", buffering=0))
            cleanup.callback(draft.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)  # for as long as this process lives
            os.fchmod(file.fileno(), 0o644)
            file.write(content.encode())
            draft.rename(path)
            cleanup.callback(path.unlink, missing_ok=True)
        except OSError as error:
            say(
                f"cannot announce the endpoint in {directory}: {error.strerror}. Set discovery_dir."
            )
        yield


def _make(directory: Path) -> None:
    """Prometheus is often another user. The default is for all of the host's users, as /tmp is."""
    is_new, is_default = not directory.is_dir(), str(directory) == Settings.discovery_dir
    directory.mkdir(parents=True, exist_ok=True)
    if (is_new or is_default) and not directory.is_symlink():
        descriptor = os.open(directory, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(descriptor).st_uid == os.geteuid():
                os.fchmod(descriptor, 0o1777 if is_default else 0o755)
        finally:
            os.close(descriptor)


def _prefix() -> str:
    return f"obsrt@{socket.gethostname()}@"


def _sweep(directory: Path) -> None:
    """Removes what hubs on this host left when they were killed."""
    for path in directory.glob("*.json"):
        if path.name.startswith(_prefix()):
            flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
            with contextlib.suppress(OSError), open(os.open(path, flags), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
