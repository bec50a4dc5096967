"""A context's physical devices, their memory, and the choice among them."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from obsrt.agent.devices.device_name import LOCAL, DeviceName
from obsrt.base.device_labels import label
from obsrt.base.errors import DeviceError
from obsrt.base.faults import ignoring
from obsrt.base.text import size


class Device:
    """Making one does not start CUDA. Asking for its memory does."""

    def __init__(self, torch_device: torch.device, limit: int | None, grows: bool) -> None:
        self.torch_device = torch_device
        self.type = "CPU" if torch_device.type == "cpu" else "GPU"
        self.parsed = replace(LOCAL, type=self.type, index=torch_device.index or 0)
        self.name, self.label = str(self.parsed), label(torch_device)
        self._limit = limit
        self._reserves = not grows and self.type == "GPU"
        self._reserve: torch.Tensor | None = None
        self._held: dict[int, int] = {}  # the bytes of each storage that the context's ops made
        self._bytes = 0
        self._lock = threading.RLock()
        self._top_up()

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Device {self.name} ({self.torch_device})>"

    @property
    def memory(self) -> int:
        """The bytes that the context may use here."""
        total = self._free_and_total()[1]
        return min(total, self._limit or total)

    @property
    def free_memory(self) -> int:
        free = self._free_and_total()[0] + (0 if self._reserve is None else self._reserve.nbytes)
        return free if self._limit is None else min(free, self._limit - self._bytes)

    def _free_and_total(self) -> tuple[int, int]:
        if self.type == "CPU":
            # Not sysconf's free pages, which leave out the page cache.
            kib = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
            return int(kib["MemAvailable:"]) * 1024, int(kib["MemTotal:"]) * 1024
        cuda, device = torch.cuda, self.torch_device
        free, total = cuda.mem_get_info(device)
        return free + cuda.memory_reserved(device) - cuda.memory_allocated(device), total

    @contextlib.contextmanager
    def room(self) -> Iterator[None]:
        """Hands the reserved memory to an op, and takes back what it leaves."""
        self._reserve = None
        try:
            yield
        finally:
            with ignoring(torch.OutOfMemoryError):
                self._top_up()

    def _top_up(self) -> None:
        if self._reserves and self._limit:
            left = max(0, self._limit - self._bytes)
            self._reserve = torch.empty(left, dtype=torch.uint8, device=self.torch_device)

    def release(self) -> None:
        self._reserves, self._reserve = False, None

    def charge(self, op: str, results: Iterable[object], inputs: Iterable[object]) -> None:
        """Counts new storages against the limit, for as long as they live."""
        if self._limit is None:
            return
        given = {id(storage) for storage in self._storages(inputs)}
        new = {id(s): s for s in self._storages(results) if id(s) not in given}
        with self._lock:
            new = {key: storage for key, storage in new.items() if key not in self._held}
            wanted = sum(storage.nbytes() for storage in new.values())
            if self._bytes + wanted > self._limit:
                raise torch.OutOfMemoryError(
                    f"{op} needs {size(wanted)} on {self.name}, where its context holds "
                    f"{size(self._bytes)} of a memory_limit of {size(self._limit)}."
                )
            for key, storage in new.items():
                self._held[key] = storage.nbytes()
                weakref.finalize(storage, self._refund, key)
            self._bytes += wanted

    def _refund(self, key: int) -> None:
        with self._lock:
            self._bytes -= self._held.pop(key)

    def _storages(self, values: Iterable[object]) -> list[torch.UntypedStorage]:
        tensors = (value for value in values if isinstance(value, torch.Tensor))
        here = (t for t in tensors if t.device == self.torch_device and t.layout == torch.strided)
        return [tensor.untyped_storage() for tensor in here]


class Devices:
    def __init__(self, gpu_limit: int | None, grows: bool) -> None:
        gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        self.cpu = Device(torch.device("cpu"), None, True)
        self.all = [self.cpu, *(Device(gpu, gpu_limit, grows) for gpu in gpus)]
        self.matching = functools.lru_cache(maxsize=256)(self._matching)
        self._by_torch_device = {device.torch_device: device for device in self.all}

    def of(self, device: torch.device) -> Device:
        if device not in self._by_torch_device:
            raise DeviceError(f"a tensor is on {device}, which is not one of {self.names()}.")
        return self._by_torch_device[device]

    def names(self) -> str:
        return ", ".join(device.name for device in self.all)

    def _matching(self, request: DeviceName) -> list[Device]:
        return [device for device in self.all if request.matches(device.parsed)]

    def choose(self, request: DeviceName, weights: Mapping[Device, tuple[int, ...]]) -> Device:
        """Among those that match: the heaviest in `weights`, else the one with most free memory."""
        matching = self.matching(request)
        if not matching:
            raise DeviceError(f"no device matches {request}. There are: {self.names()}.")
        if holding := [device for device in weights if device in matching]:
            return max(holding, key=weights.__getitem__)
        if request.type is None or not matching[1:]:
            return matching[0]
        return max(matching, key=lambda device: device.free_memory)
