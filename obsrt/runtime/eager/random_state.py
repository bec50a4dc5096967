"""The state of the default generators, for a call that draws later or in another process."""

import torch

from obsrt.agent.probe import keys
from obsrt.base.errors import OpError


class RandomState:
    """Of the CPU, and of `device` if it is a GPU."""

    def __init__(self, device: torch.device | None) -> None:
        self._gpu = None if device is None or device.type == "cpu" else device.index
        self._states = self._current()

    @property
    def is_current(self) -> bool:
        return self._states == self._current()

    def check(self) -> None:
        if not self.is_current:
            raise OpError(
                "it draws random numbers, and the random state changed while it was queued. Wait "
                "for its first call: later ones wait by themselves."
            )

    def restore(self) -> None:
        states = [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in self._states]
        torch.set_rng_state(states[0])
        if self._gpu is not None:
            torch.cuda.set_rng_state(states[1], self._gpu)

    def again(self) -> "RandomState":
        return RandomState(None if self._gpu is None else torch.device("cuda", self._gpu))

    def _current(self) -> list[bytes]:
        with keys.unwatched():
            on_gpu = [] if self._gpu is None else [torch.cuda.get_rng_state(self._gpu)]
            return [each.numpy().tobytes() for each in (torch.get_rng_state(), *on_gpu)]
