"""The HTTP server behind `/metrics` and the live page."""

import errno
import os
import re
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from obsrt.errors import ObsrtError
from obsrt.messages import say_once

MAX_CONNECTIONS = 32
TIMEOUT_SECONDS = 10

_LOOPBACK_NAME = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


class Route(NamedTuple):
    content_type: str
    body: Callable[[bool], bytes]  # told whether the request is from this machine, by its own name


class Endpoint(socketserver.ThreadingTCPServer):
    """Binds when made, so that a taken port is known early, and answers after `serve()`."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int, routes: Mapping[str, Route]) -> None:
        self.routes = routes
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._thread: threading.Thread | None = None
        self._closing = False
        try:
            self.address_family, *_, address = socket.getaddrinfo(
                host.strip("[]"), port, type=socket.SOCK_STREAM
            )[0]
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                raise ObsrtError(
                    f"port {port} on {host} is already in use, perhaps by another obsrt. "
                    "Choose one with --port N, any free one with --port 0, or none with --port off."
                ) from None
            raise ObsrtError(f"cannot listen on {host}, port {port}: {error}") from None
        # A forked child that outlives the program must not keep the port.
        os.register_at_fork(after_in_child=self.socket.close)

    @property
    def port(self) -> int:
        return int(self.server_address[1])

    @property
    def url(self) -> str:
        host = str(self.server_address[0])
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def serve(self) -> None:
        self._thread = threading.Thread(target=self._accept, name="obsrt-endpoint", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        if self._thread and self._thread.is_alive():
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread, which never polls
            self._thread.join(TIMEOUT_SECONDS)
        self.server_close()

    def _accept(self) -> None:
        while not self._closing:
            self.handle_request()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is not the program's concern."""


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    timeout = TIMEOUT_SECONDS

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        route = self.server.routes.get(path)
        if route is None:
            self.send_error(HTTPStatus.NOT_FOUND, explain="Metrics are at /metrics")
            return
        try:
            body = route.body(self._is_local())
        except Exception as error:
            say_once(f"could not answer {path}: {error!r}", topic=path)
            self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR)
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", route.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.end_headers()
        self.wfile.write(body)

    def _is_local(self) -> bool:
        # The name matters too: a web page can point its own at loopback.
        named = _LOOPBACK_NAME.fullmatch(self.headers.get("Host", ""))
        return bool(named) and self.client_address[0] in ("127.0.0.1", "::1", "::ffff:127.0.0.1")

    def log_message(self, format: str, *args: Any) -> None:
        pass
