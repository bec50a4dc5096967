"""Keeps queued ops in the program's order with all else that touches their tensors.

What goes through obsrt waits for them. A plain write cannot, so it fails the op that it overtook.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any

import torch

from obsrt.agent.probe import keys
from obsrt.runtime.eager import state
from obsrt.runtime.eager.failures import Outcome

if TYPE_CHECKING:
    from obsrt.runtime.eager.handle import Handle

queued: dict[Access, None] = {}
"""Of the ops that have not finished, on any executor, in order."""

lost: list[Access] = []
"""The writes that were queued in the parent when this process was forked."""

_stamps = weakref.WeakValueDictionary[object, "weakref.WeakSet[_Stamp]"]()  # by memory
_lock = threading.RLock()


def storage_of(tensor: torch.Tensor) -> int:
    """The same for tensors that share memory."""
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)


class _Stamp:
    """Shows whether a tensor has been changed."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.renew()

    def renew(self) -> None:
        tensor, self._values = self.tensor, None
        self.storage, self._was = storage_of(tensor), (_version(tensor), tensor.requires_grad)
        self._siblings = _stamps.setdefault(self.storage, weakref.WeakSet())
        self._siblings.add(self)
        # A part shares its version with the rest of its base, which the program may be filling.
        if tensor._base is not None and tensor.numel() < tensor._base.numel():
            with keys.unwatched():
                self._values = tensor.detach().clone()

    def holds(self) -> bool:
        tensor, (version, requires_grad) = self.tensor, self._was
        if tensor.requires_grad != requires_grad or storage_of(tensor) != self.storage:
            return False
        if _version(tensor) == version:
            return True
        with keys.unwatched():
            return self._values is not None and torch.equal(tensor, self._values)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _stamp(tensor: torch.Tensor) -> _Stamp:
    known = (each for each in _stamps.get(storage_of(tensor), ()) if each.tensor is tensor)
    return next(filter(_Stamp.holds, known), None) or _Stamp(tensor)


def accept(memories: Iterable[object]) -> None:
    """Says that obsrt itself has changed the tensors on these storages."""
    with _lock:
        for memory in memories:
            for each in list(_stamps.get(memory, ())):
                each.renew()


class Access:
    """The handles that one op reads, and those of them that it writes."""

    def __init__(
        self, reads: Sequence[Handle] = (), writes: Sequence[Handle] = (), at_once: bool = False
    ) -> None:
        self._reads, self._writes = reads, writes
        self.at_once = at_once
        """Whether the program could see its effect without obsrt, so that it cannot be queued."""
        self.outcome = Outcome()
        self.executor: object = None
        self._stamps: list[_Stamp] = []
        self._awaited: list[Outcome] = []

    def is_healthy(self) -> bool:
        """Waits for its inputs."""
        return all(each.settled() is not None for each in self._reads)

    def queue(self, executor: object) -> None:
        with _lock:
            for each in self._reads:
                if outcome := each.awaited():
                    self._awaited.append(outcome)
                elif isinstance(tensor := each.settled(), torch.Tensor):
                    self._stamps.append(_stamp(tensor))
            self.executor, queued[self] = executor, None

    def wait_its_turn(self) -> None:
        """For other executors' earlier ops that write what it reads, or read what it writes."""
        if not (queued or lost):
            return
        with _lock:
            earlier = [*lost, *queued]
        if self.executor:
            earlier = [x for x in earlier[: earlier.index(self)] if x.executor is not self.executor]
        for handle in self._reads if earlier else ():
            handle.settled()
        reads, writes = _memories(self._reads), _memories(self._writes)
        # In order, since an input that is not ready may turn out to be a view of these.
        for each in earlier:
            if reads & _memories(each._writes):
                each.outcome.result() if each in lost else wait([each.outcome])
            elif writes and writes & _memories(each._reads):
                wait([each.outcome])

    def run(self, work: Callable[[], Any]) -> Any:
        for each in self._reads:
            each.settled()
        self.wait_its_turn()
        self._stamps += [stamp for outcome in self._awaited for stamp in outcome.stamps]
        self._check()
        written = _memories(self._writes)
        try:
            results = work()
        finally:
            accept(written)
        self._check()
        if self._stamps and isinstance(results, list):
            viewed = {storage_of(each) for each in results if isinstance(each, torch.Tensor)}
            self.outcome.stamps = list({x for x in self._stamps if x.storage in viewed})
        return results

    def took_default(self, results: Any) -> bool:
        """Whether a result has the default dtype, and no input has."""
        inputs = [each.settled() for each in self._reads]
        given, made = ({getattr(x, "dtype", None) for x in side} for side in (inputs, results))
        return torch.get_default_dtype() in made - given

    def finish(self) -> None:
        with _lock:
            queued.pop(self, None)
        self._reads, self._writes, self._stamps, self._awaited = (), (), [], []

    def _check(self) -> None:
        with _lock:
            if not all(each.holds() for each in self._stamps):
                raise RuntimeError(
                    "the program changed one of its inputs while it was queued. Wait first, or "
                    "write through a handle's tensor(), which waits."
                )


def _memories(handles: Sequence[Handle]) -> set[object]:
    ready = (each.settled() for each in handles if each.is_ready)
    return {
        storage_of(each) if isinstance(each, torch.Tensor) else each.memory
        for each in ready
        if each is not None
    }


def hand_over(handle: Handle) -> None:
    """Waits until the program may do anything with its tensor."""
    if not state.thread.is_executor:
        Access([handle], [handle]).wait_its_turn()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for each in queued:
        each.outcome.abandon()
    lost.extend(each for each in queued if each._writes and each.outcome.failure)
    queued.clear()


os.register_at_fork(after_in_child=_after_fork)
