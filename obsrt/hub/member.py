"""A watched process's side of the hub: it starts or finds one, and hands over its arenas."""

import dataclasses
import errno
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from obsrt.counts import rows
from obsrt.errors import ObsrtError
from obsrt.hub import wire
from obsrt.hub.address import Role, new_address, siblings
from obsrt.messages import say, say_once
from obsrt.metrics.listening import listen, url_of
from obsrt.settings import Settings
from obsrt.snapshot import Build

# It forks at once, so that the program never has it for a child.
_START = (
    "import os, sys; os.fork() and os._exit(0); import json; given = json.loads(sys.argv[1]); "
    "sys.path += given['path']; from obsrt.hub.server import main; main(given)"
)


class Member:
    """Without a hub, or once it has lost it, a process still counts for itself."""

    def __init__(self, settings: Settings, role: Role) -> None:
        self._settings = settings
        outputs = settings.metrics_file, settings.report, settings.push_url
        needs_hub = settings.port is not None or any(outputs)
        self.address = role.hub or (new_address() if needs_hub else None)
        self._siblings = siblings() if role.hub else 0
        self._sockets: list[socket.socket] = []
        self.is_child, self._is_missing = role.is_child, False
        self.url: str | None = None
        rank = os.environ.get("RANK", "")
        self.rank = rank if rank.isdecimal() and "WORLD_SIZE" in os.environ else rows.NO_RANK

    @property
    def has_hub(self) -> bool:
        return self.address is not None

    def find_hub(self) -> None:
        """Unless another rank has, binds the sockets of the hub that `join` starts."""
        if self.address is None or self.is_child:
            return
        try:
            self._sockets.append(wire.bind(self.address))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                self._lose_hub(error)
                if self._settings.port is not None:
                    raise ObsrtError(f"cannot start the endpoint's process: {error}") from None
            return
        settings = self._settings
        if settings.port is None:
            return
        if settings.tls_cert or settings.tls_key or settings.token_file:
            from obsrt.metrics.access import read_access

            read_access(settings)  # to fail here, where the program can still be stopped
        self._sockets.append(listen(settings.host, settings.port))
        self.url = url_of(self._sockets[1], is_tls=bool(settings.tls_cert))
        if settings.token_file and not settings.tls_cert and "//127." not in self.url:
            say("warning: without tls_cert, the endpoint's token crosses the network in the clear.")

    def join(self, build: Build) -> None:
        is_first = bool(self._sockets)
        if is_first:
            self._start_hub(build)
        answered = not is_first and not self.is_child
        answer = self._send({"do": "join", "leads": not self.is_child}, answered=answered)
        if answer:
            self.url = answer["url"]
        elif self.url:
            say(f"metrics at {self.url}/metrics, live page at {self.url}/")

    def forked(self) -> None:
        self.is_child = True
        if not self._settings.children:
            self.address = None

    def share(self, renew: Callable[[bool], int | None]) -> None:
        try:
            descriptor = renew(self.has_hub)
        except OSError as error:
            self._is_missing = True  # though the hub must still hear that it has left
            self._say_missing(error)
            return
        if descriptor is not None:
            self._send({"do": "share"}, descriptor)
            os.close(descriptor)

    def take_rank(self, rank: int) -> None:
        if self.rank == rows.NO_RANK:
            self.rank = str(rank)
            self._send({"do": "rank"})

    def leave(self) -> tuple[bool, dict[str, rows.Rows] | None]:
        """Whether the job's outputs are this process's to write, and all ranks' rows if so."""
        if self._sockets:  # the hub never started
            self._close_sockets()
            self.address = None
        if self.is_child:
            return False, None
        answer = self._send({"do": "leave"}, answered=True)
        if answer is None:
            return True, None
        return answer["is_last"], None if self._is_missing else rows.from_json(answer["rows"])

    def _start_hub(self, build: Build) -> None:
        package_parent = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        given = {
            "path": [*(each for each in sys.path if os.path.isabs(each)), package_parent],
            "settings": dataclasses.asdict(self._settings),
            "sockets": [each.fileno() for each in self._sockets],
            "build": build,
            "first": os.getpid(),
            "leaders": self._siblings or 1,
            "launcher": os.getppid(),
        }
        outputs = self._settings.metrics_file, self._settings.report
        try:
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", _START, json.dumps(given)],
                stdin=subprocess.DEVNULL,
                stdout=None if "/dev/stdout" in outputs else subprocess.DEVNULL,
                pass_fds=[each.fileno() for each in self._sockets],
                start_new_session=True,  # out of reach of Ctrl-C
                check=True,
            )
        except (OSError, subprocess.CalledProcessError):
            self._lose_hub(OSError(f"{sys.executable} could not start the endpoint's process"))
            self.url = None
        self._close_sockets()

    def _close_sockets(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    def _send(self, message: Any, descriptor: int | None = None, answered: bool = False) -> Any:
        if self.address is None:
            return None
        about = {"rank": self.rank, "parent": os.getppid()}
        try:
            return wire.send(self.address, {**message, **about}, descriptor, answered)
        except (OSError, ValueError) as error:
            # A child that outlives its job finds no hub, and has nothing to say about that.
            if self.is_child and isinstance(error, ConnectionError):
                self.address = None
                return None
            self._lose_hub(error)
            return None

    def _lose_hub(self, error: Exception) -> None:
        self.address = None
        self._say_missing(error)

    def _say_missing(self, error: Exception) -> None:
        say_once(f"process {os.getpid()} is not part of the endpoint's figures: {error!r}")
