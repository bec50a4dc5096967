"""An op that is built up, executed, and used again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from obsrt.agent.devices.device_name import DeviceName
from obsrt.base.errors import OpError
from obsrt.runtime.eager import schema
from obsrt.runtime.eager.calls import OpCall
from obsrt.runtime.eager.devices import Device
from obsrt.runtime.eager.handle import Handle
from obsrt.runtime.eager.hazards import queued
from obsrt.runtime.eager.named_functions import NamedCall
from obsrt.runtime.eager.state import detours, unscoped

if TYPE_CHECKING:
    from obsrt.runtime.eager.context import Context

MAX_SHORTCUTS = 4096

_PLAIN = (Tensor, torch.nn.Parameter)


Shortcut = tuple[Callable[..., Any], int, Device, torch.device | None]
"""How an op ran last time: its function, number of inputs, device, and torch device if a GPU.

It holds again for plain tensors on that device. A plain tuple, which unpacks fastest.
"""


@functools.lru_cache(maxsize=1024)
def _canonical(name: str) -> str:
    return str(DeviceName.parse(name))


class Op:
    """Not for several threads at once. `Context.op` makes one."""

    __slots__ = ("_attrs", "_context", "_device", "_inputs", "_name", "_shortcut")

    def __init__(self, context: Context, name: str, device: object = None) -> None:
        self._context = context
        self._inputs: list[Any] = []
        self._attrs: dict[str, Any] = {}
        self.reset(name, device)

    def __repr__(self) -> str:
        return f"<Op {self._name} on {self._device or 'any device'}>"

    def reset(self, name: str, device: object = None) -> None:
        """Become another op, with no inputs and no attributes."""
        if name not in self._context.functions:
            schema.overloads(name)
        self._device = "" if device is None else _canonical(str(device))
        self._name = name
        self._inputs.clear()
        self._attrs.clear()
        self._shortcut: Shortcut | None = None

    @property
    def name(self) -> str:
        return self._name

    @property
    def device(self) -> str:
        """What was asked for, and once the op has been placed, that device's full name."""
        return self._device

    @device.setter
    def device(self, name: object) -> None:
        self._device = "" if name is None else _canonical(str(name))
        self._shortcut = None

    def add_input(self, value: object) -> None:
        """A tensor, a handle, a NumPy array, a number, or None for an optional one."""
        self._inputs.append(value)

    def add_input_list(self, values: Iterable[object]) -> None:
        self._inputs.append(list(values))

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(self._attrs)

    def set_attr(self, name: str, value: object) -> None:
        if self._name not in self._context.functions:
            schema.check_attr(self._name, name, value)
        self._attrs[name] = list(value) if isinstance(value, list) else value
        self._shortcut = None

    def get_attr(self, name: str) -> Any:
        """The value that was set, or else the schema's default."""
        if name in self._attrs:
            return self._attrs[name]
        is_function = self._name in self._context.functions
        for overload in () if is_function else schema.overloads(self._name):
            if name in overload.attrs and overload.attrs[name].has_default_value():
                return overload.attrs[name].default_value
        raise OpError(f"{self._name} has no value for the attribute {name!r}.")

    def add_attrs(self, source: Any) -> None:
        """Take over those of another op or call, where this op has not set its own."""
        for name, value in source.attrs.items():
            if name not in self._attrs:
                self.set_attr(name, value)

    def execute(self) -> tuple[Handle, ...]:
        """Drops the inputs, and keeps the attributes and the chosen device."""
        inputs = self._inputs
        try:
            shortcut = self._shortcut
            if shortcut is None:
                shortcut = self._context.shortcuts.get(self._key())
                if shortcut is None:
                    return self._execute()
            function, arity, device, gpu = shortcut
            if detours or queued or len(inputs) != arity:
                return self._execute()
            tensors = []
            for each in inputs:
                if type(each) is not Tensor:
                    each = each.tensor() if type(each) is Handle else each
                    if type(each) not in _PLAIN:
                        return self._execute()
                if not (each.is_cpu if gpu is None else each.device == gpu):
                    return self._execute()
                tensors.append(each)
            if shortcut is not self._shortcut:
                self._shortcut, self._device = shortcut, device.name
            result = function(*tensors, **self._attrs) if self._attrs else function(*tensors)
            return (Handle(self._context, device, result),)
        finally:
            inputs.clear()

    def _key(self) -> tuple[object, ...]:
        return self._name, self._device, *self._attrs, *map(type, self._attrs.values())

    @unscoped
    def _execute(self) -> tuple[Handle, ...]:
        context = self._context
        plain: list[Handle] = []
        inputs = [self._adopt(each, plain) for each in self._inputs]
        if self._name in context.functions:
            named = NamedCall(context, self._name, inputs, self._attrs)
            named.plain = plain
            results = tuple(context.dispatch(named, context.scope.merge(self._device)))
            self._device = named.placed_on
            return results
        if inputs and all(isinstance(each, int | float | complex) for each in inputs):
            inputs[0] = context.handle(torch.tensor(inputs[0]))  # something that can be placed
        overload = schema.resolve(self._name, inputs, self._attrs)
        call = OpCall(context, overload, inputs, self._attrs)
        call.plain = plain
        results = tuple(context.dispatch(call, context.scope.merge(self._device)))
        asked, self._device, self._shortcut = self._key(), call.placed_on, None

        if context.is_plain and not detours and overload.is_direct(len(inputs), self._attrs):
            place = results[0].place
            all_there = all(type(each) is Handle and each.place is place for each in inputs)
            if (
                all_there
                and isinstance(place, Device)
                and DeviceName.parse(asked[1]).matches(place.name)
            ):
                if len(context.shortcuts) >= MAX_SHORTCUTS:
                    context.shortcuts.clear()
                gpu = place.torch_device if place.type == "GPU" else None
                shortcut = (overload.function, len(inputs), place, gpu)
                context.shortcuts[asked] = context.shortcuts[self._key()] = shortcut
        return results

    def _adopt(self, value: Any, plain: list[Handle]) -> Any:
        if isinstance(value, list | tuple):
            return [self._adopt(each, plain) for each in value]
        if value is None or isinstance(value, int | float | complex | Handle):
            return value
        plain.append(self._context.handle(value))
        return plain[-1]
