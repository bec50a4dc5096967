"""How a context and its workers find each other."""

import queue
import ssl
import time
from collections.abc import Collection
from typing import NamedTuple

from obsrt.base.errors import DeviceError, ObsrtError, WorkerError
from obsrt.base.faults import ignoring
from obsrt.runtime.remote.secret import Secret
from obsrt.runtime.remote.transport import (
    HANDSHAKE_SECONDS,
    Address,
    Connection,
    Server,
    parse_address,
)


class Offer(NamedTuple):
    """A worker's first message. The answer is why it is refused, or every task's address."""

    task: str
    address: Address
    devices: list[tuple[str, int | None, str]]  # the type, the index, and torch's name


class Gathering:
    """The context's side. A worker lives for as long as the connection that it came by."""

    def __init__(self, tasks: Collection[str], address: str, secret: Secret) -> None:
        self._tasks, self._address, self._secret = tasks, address, secret
        self._joined: dict[str, tuple[Offer, Connection]] = {}
        self._arrivals: queue.SimpleQueue[str] = queue.SimpleQueue()
        at = parse_address(address)
        try:
            self._server = Server(at, secret, self._admit)
        except ObsrtError:
            raise DeviceError(
                f"cannot open a cluster at {address}: it is taken, or not here."
            ) from None

    def _admit(self, connection: Connection) -> None:
        offer: Offer = connection.receive()
        if offer.task not in self._tasks:
            why = f"has no {offer.task}, only {', '.join(self._tasks)}"
        elif self._joined.setdefault(offer.task, (offer, connection))[1] is not connection:
            why = f"has another worker for {offer.task} already"
        else:
            return self._arrivals.put(offer.task)
        connection.send(f"the cluster at {self._address} {why}.")
        return connection.close()

    def wait(self, seconds: float) -> list[Offer]:
        deadline = time.monotonic() + seconds
        try:
            for _ in self._tasks:
                self._arrivals.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            missing = ", ".join(task for task in self._tasks if task not in self._joined)
            stranger = f" Someone came who lacks the secret in {self._secret.path}."
            stranger *= self._server.has_refused
            raise WorkerError(
                f"{missing} did not join within {seconds:g} s. Start each with: obsrt worker "
                f"--cluster {self._address} --job NAME --task N{stranger}"
            ) from None
        offers = [self._joined[task][0] for task in self._tasks]
        self._tell_all({each.task: each.address for each in offers})
        return offers

    def close(self, dismisses: bool) -> None:
        self._server.close()
        if dismisses:
            self._tell_all(None)
        for _, connection in list(self._joined.values()):
            connection.close()

    def _tell_all(self, message: object) -> None:
        for _, connection in list(self._joined.values()):
            with ignoring(OSError):  # it has died, which its first call will say
                connection.send(message)


def find_context(address: str, secret: Secret, seconds: float) -> Connection:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return Connection.to(parse_address(address), secret, HANDSHAKE_SECONDS)
        except ssl.SSLError:
            raise DeviceError(
                f"whoever listens at {address} does not hold the secret in {secret.path}. Copy "
                "that file from the context's host, or name it with --cluster-secret."
            ) from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise DeviceError(f"no context opened a cluster at {address}: {error}.") from None
            time.sleep(0.1)
