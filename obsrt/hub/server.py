"""The hub's process. It ends with the job's leaders: the processes that obsrt was started in."""

import contextlib
import json
import os
import select
import signal
import socket
import threading
import time
from typing import Any

from obsrt.counts import rows
from obsrt.hub import wire
from obsrt.hub.processes import Processes, start_of
from obsrt.messages import say_once
from obsrt.metrics.listening import url_of
from obsrt.outputs import write_outputs
from obsrt.settings import Settings
from obsrt.snapshot import Build, Snapshot

LEADER_POLL_SECONDS = 0.1
BURIAL_SECONDS = 1.0


class Hub:
    def __init__(self, given: Any) -> None:
        self._settings, self._build = Settings.from_json(given["settings"]), Build(*given["build"])
        self._control, *self._listeners = (socket.socket(fileno=each) for each in given["sockets"])
        self._url = (
            url_of(self._listeners[0], bool(self._settings.tls_cert)) if self._listeners else None
        )
        self._processes, self._started = Processes(), time.monotonic()
        self._leaders = {given["first"]: start_of(given["first"])}
        self._expected, self._joined = given["leaders"], {given["first"]}
        self._launcher = given["launcher"], start_of(given["launcher"])
        self._serving = contextlib.ExitStack()
        self._rendering = threading.Lock()
        self._is_over = False

    def run(self) -> None:
        with self._serving:
            if self._listeners:
                self._serve(self._listeners[0])
            buried = time.monotonic()
            while not self._is_over:
                if self._has_message(LEADER_POLL_SECONDS):
                    self._answer()
                elif not self._awaits_leaders():  # the last was killed, or left by os._exit
                    self._end_for_the_dead()
                if time.monotonic() - buried > BURIAL_SECONDS:
                    self._processes.bury_the_dead()
                    buried = time.monotonic()

    def _serve(self, listener: socket.socket) -> None:
        from obsrt.hub.discovery import announced
        from obsrt.live import page
        from obsrt.metrics.access import read_access
        from obsrt.metrics.endpoint import Endpoint, Route

        metrics = Route("text/plain; version=0.0.4; charset=utf-8", self._scrape)
        routes = {"/metrics": metrics, **page.routes(self._snapshot)}
        endpoint = Endpoint(listener, routes, read_access(self._settings))
        self._serving.callback(endpoint.close)
        endpoint.serve()
        if self._settings.discovery_dir and self._url:
            self._serving.enter_context(announced(self._settings.discovery_dir, self._url))

    def _scrape(self, is_local: bool) -> bytes:
        from obsrt.metrics.collector import render

        with self._rendering:  # so that a flood of scrapes holds one snapshot in memory
            return render(self._snapshot())

    def _snapshot(self) -> Snapshot:
        self._hear_all()
        seconds = time.monotonic() - self._started
        return rows.snapshot_of(self._processes.by_rank(), self._settings, seconds, self._build)

    def _hear_all(self) -> None:
        """Lets the main thread take in the processes that have announced themselves."""
        deadline = time.monotonic() + 1
        while not self._is_over and time.monotonic() < deadline and self._has_message(0):
            time.sleep(0.001)

    def _has_message(self, within_seconds: float) -> bool:
        poll = select.poll()  # not select(), since the socket has the program's own high number
        poll.register(self._control, select.POLLIN)
        return bool(poll.poll(within_seconds * 1000))

    def _awaits_leaders(self) -> bool:
        leaders = self._leaders.items()
        self._leaders = {pid: start for pid, start in leaders if start and start_of(pid) == start}
        pid, start = self._launcher
        more_to_come = len(self._joined) < self._expected and start and start_of(pid) == start
        return bool(self._leaders or more_to_come)

    def _end(self) -> None:
        self._is_over = True
        self._serving.close()
        self._control.close()

    def _end_for_the_dead(self) -> None:
        self._end()
        write_outputs(self._settings, self._snapshot(), with_summary=True)

    def _answer(self) -> None:
        descriptor = None
        try:
            with self._control.accept()[0] as connection:
                pid = wire.peer_of(connection)
                message, descriptor = wire.receive(connection)
                self._processes.hear(pid, message["parent"], message["rank"], descriptor)
                answer = self._act(pid, message)
                with contextlib.suppress(ConnectionError):  # not every sender waits for it
                    connection.sendall(json.dumps(answer).encode())
        except Exception as error:
            say_once(f"a process is not part of the endpoint's figures: {error!r}", topic="hub")
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _act(self, pid: int, message: Any) -> Any:
        if message["do"] == "join" and message["leads"]:
            self._leaders[pid] = start_of(pid)
            self._joined.add(pid)
        if message["do"] not in ("leave", "die"):
            return {"url": self._url}
        self._leaders.pop(pid, None)
        if self._awaits_leaders():
            return {"is_last": False, "rows": {}}
        if message["do"] == "die":  # from a signal handler, which waits for any answer
            return self._end_for_the_dead()
        self._end()  # before the answer, so that the port is free when the program has ended
        return {"is_last": True, "rows": rows.to_json(self._processes.by_rank())}


def main(given: Any) -> None:
    # A supervisor may signal the whole job. The hub stays to write what the program cannot.
    for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(each, signal.SIG_IGN)
    Hub(given).run()
