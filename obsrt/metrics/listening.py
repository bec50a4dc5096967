"""Binds the endpoint's port. The program does that itself, so that a taken one is known early."""

import errno
import socket

from obsrt.errors import ObsrtError

MAX_CONNECTIONS = 32


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=MAX_CONNECTIONS)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ObsrtError(
                f"port {port} on {host} is already in use, perhaps by another obsrt. "
                "Choose one with --port N, any free one with --port 0, or none with --port off."
            ) from None
        raise ObsrtError(f"cannot listen on {host}, port {port}: {error}") from None


def url_of(listener: socket.socket, is_tls: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    return f"http{'s' * is_tls}://{f'[{host}]' if ':' in host else host}:{port}"
