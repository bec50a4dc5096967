"""A line to one worker: calls that cannot hang, a heartbeat, and freeing."""

import contextlib
import pickle
import queue
import threading
from collections.abc import Sequence
from typing import Any

from obsrt.base.errors import WorkerError
from obsrt.base.faults import pass_on
from obsrt.runtime.remote import worker
from obsrt.runtime.remote.secret import Secret
from obsrt.runtime.remote.transport import Address, Connection, Peer


class Link:
    def __init__(self, task: str, address: Address, secret: Secret, timeout: float) -> None:
        self.task, self._timeout, self._peer = task, timeout, Peer(address, secret)
        self.loss: str | None = None
        self.defined: dict[str, object] = {}  # a digest of each function that it has been sent
        self.defining = threading.Lock()  # held from then until the function has run
        self._dependent: set[Connection] = set()  # those whose call cannot end without it
        # A finalizer may run anywhere, even inside a call, and only this queue is safe there.
        self._unwanted: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.release = self._unwanted.put
        self._beating = threading.Thread(target=self._beat, name="obsrt-heartbeat", daemon=True)
        self._beating.start()

    def call(self, function: Any, *args: Any, needs: Sequence["Link"] = ()) -> worker.Reply:
        """It may take any time, for as long as this worker and those it `needs` are alive."""
        links = [self, *needs]
        _check(links)
        try:
            with self._peer.connection(self._timeout) as line, contextlib.ExitStack() as waiting:
                for link in links:
                    link._dependent.add(line)
                    waiting.callback(link._dependent.discard, line)
                _check(links)
                reply: worker.Reply = line.ask((function, *args))
        except OSError as error:
            pass_on(error)
            self.ping(needs)
            raise WorkerError(f"a call to {self.task} failed: {error}") from None
        if reply.error is None:
            return reply
        self.ping(needs)
        failure = pickle.loads(reply.error)
        if hasattr(failure, "add_note"):
            failure.add_note(f"It happened on {self.task}.")
        raise failure

    def ping(self, others: Sequence["Link"] = ()) -> int:
        """Raises if any is lost. Returns the bytes that this one holds."""
        held = [each._free([]) for each in (self, *others)]
        _check([self, *others])
        return held[0]

    def close(self) -> None:
        self._unwanted.put(None)
        self._beating.join()
        self._lose("its context has left the cluster")

    def _lose(self, why: str) -> None:
        self.loss = self.loss or why
        for line in list(self._dependent):
            line.interrupt()
        self._peer.close()

    def _free(self, numbers: list[int]) -> int:
        if self.loss:
            return 0
        # A beat is sent each quarter of the timeout, and gets the rest to come back.
        seconds = self._timeout * 0.75
        try:
            with self._peer.connection(seconds) as line:
                return int(line.ask((worker.free, numbers), seconds).value)
        except OSError as error:
            pass_on(error)
            is_silent = isinstance(error, TimeoutError)
            self._lose(f"it has not answered for {self._timeout:g} s" if is_silent else str(error))
        return 0

    def _beat(self) -> None:
        while not self.loss:
            numbers = []
            with contextlib.suppress(queue.Empty):
                numbers.append(self._unwanted.get(timeout=self._timeout / 4))
                while True:
                    numbers.append(self._unwanted.get_nowait())
            if None in numbers:
                return
            self._free([each for each in numbers if each is not None])


def _check(links: Sequence[Link]) -> None:
    for link in links:
        if link.loss:
            raise WorkerError(f"the worker {link.task} is lost: {link.loss}.")
