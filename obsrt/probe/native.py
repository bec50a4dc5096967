"""The Python side of the native probe: loads the library, answers its calls, reads its counters."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from obsrt.errors import BuildError
from obsrt.patches import never_compiled
from obsrt.placement import copies
from obsrt.placement.rules import OPS_WITH_HOST_ARGUMENTS, Role, rules_for
from obsrt.probe.base import OpCounts, Probe
from obsrt.probe.transfers import SLOW_HOST_OP_SECONDS, SYNCING_OPS
from obsrt.snapshot import MAX_BUCKETS, Histogram, OpKey


class _Reading(ctypes.Structure):
    _fields_ = (
        ("op", ctypes.c_char_p),
        ("device", ctypes.c_char_p),
        ("seconds", ctypes.c_double),
        ("errors", ctypes.c_uint64),
        ("buckets", ctypes.c_uint64 * MAX_BUCKETS),
    )


class NativeProbe(Probe):
    kind = "native"

    def __init__(self, library: Path) -> None:
        super().__init__()
        try:
            self._native = ctypes.CDLL(str(library))
        except OSError as error:
            raise BuildError(f"cannot load the native probe: {error}") from None
        self._native.obsrt_install.restype = ctypes.c_char_p
        quick = ctypes.PyDLL(str(library))  # keeps the GIL
        quick.obsrt_operator.restype = quick.obsrt_set_running.restype = ctypes.c_void_p
        quick.obsrt_set_running.argtypes = [ctypes.c_void_p]
        self._operator = functools.cache(lambda name: quick.obsrt_operator(name.encode()))
        self._set_running = quick.obsrt_set_running
        self._before: dict[OpKey, _Reading] = {}
        self._callbacks = torch.library.Library("_obsrt", "DEF")
        self._define_callbacks()

    def read(self) -> OpCounts:
        bounds = self.services.buckets
        counts = OpCounts({}, {})
        zero = _Reading()
        for key, now in self._read_totals().items():
            before = self._before.get(key, zero)
            buckets = tuple(now.buckets[i] - before.buckets[i] for i in range(len(bounds) + 1))
            if any(buckets):
                counts.durations[key] = Histogram(bounds, buckets, now.seconds - before.seconds)
            if now.errors > before.errors:
                counts.errors[key] = now.errors - before.errors
        return counts

    def enter(self, op: str) -> Any:
        return self._set_running(self._operator(op))

    def leave(self, previous: Any) -> None:
        self._set_running(previous)

    def _read_totals(self) -> dict[OpKey, _Reading]:
        capacity = 512
        while True:
            readings = (_Reading * capacity)()
            count = self._native.obsrt_read(readings, capacity)
            if count <= capacity:
                return {OpKey(r.op.decode(), r.device.decode()): r for r in readings[:count]}
            capacity = 2 * count

    def _install(self) -> None:
        lists = (" ".join(ops).encode() for ops in (OPS_WITH_HOST_ARGUMENTS, SYNCING_OPS))
        if failure := self._native.obsrt_install(*lists):
            raise BuildError(f"the native probe does not fit this PyTorch: {failure.decode()}")

    def _uninstall(self) -> None:
        self._native.obsrt_uninstall()

    def _activate(self) -> None:
        # Only its own thread may write a counter, so a new session subtracts instead of clearing.
        self._before = self._read_totals()
        bounds = self.services.buckets
        slow = ctypes.c_double(SLOW_HOST_OP_SECONDS)
        self._native.obsrt_start((ctypes.c_double * len(bounds))(*bounds), len(bounds), slow)

    def _deactivate(self) -> None:
        self._native.obsrt_stop()

    def _define_callbacks(self) -> None:
        def define(schema: str, function: Callable[..., Any]) -> None:
            self._callbacks.impl(self._callbacks.define(schema), never_compiled(function), "CPU")

        define("roles(str op, str overload) -> int[]", _roles)
        define(
            "place(str op, str overload, Any[] arguments, str? refusal)"
            " -> (int[], int[], Tensor[], Tensor[], Tensor[])",
            self._place,
        )
        define(
            "write_back(Tensor[] originals, Tensor[] copies) -> ()",
            lambda originals, made: copies.write_back(zip(originals, made, strict=True)),
        )
        define(
            "copied(str op, Tensor src, Tensor dst, float seconds, float? wait) -> ()",
            lambda *event: self.services.transfers.copied(*event),
        )
        define(
            "synced(str op, Device device, float seconds) -> ()",
            lambda *event: self.services.transfers.synced(*event),
        )
        define(
            "slow_on_host(str op, float seconds) -> ()",
            lambda *event: self.services.transfers.slow_on_host(*event),
        )
        define(
            "begin_sample(str op, Device device) -> int",
            lambda *event: self.services.device_timer.begin(*event),
        )
        define("end_sample() -> ()", lambda: self.services.device_timer.end())

    def _place(
        self, op: str, overload: str, arguments: list[object], refusal: str | None
    ) -> tuple[list[Any], ...]:
        rules, placer = rules_for(op, overload), self.services.placer
        if refusal is None:
            plan = placer.prepare(rules, arguments)
        else:
            plan = placer.recover(rules, arguments, refusal)
        return (
            [each.position for each, _ in plan.replacements],
            [each.item or 0 for each, _ in plan.replacements],
            [copy for _, copy in plan.replacements],
            [original for original, _ in plan.write_backs],
            [copy for _, copy in plan.write_backs],
        )


def _roles(op: str, overload: str) -> list[int]:
    rules = rules_for(op, overload)
    return [int(role if rules.is_known else Role.ANYWHERE) for role in rules.roles]
