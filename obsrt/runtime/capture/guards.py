"""What must be as it was for a capture to hold, and the way to the tensors that it uses.

A guard is a path from the callable or its arguments. It keeps none of the objects on it alive, and
finds a tensor that has been replaced by another like it.
"""

import types
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from obsrt.runtime.capture.members import (
    CONTAINERS,
    GRAD,
    MISSING,
    Globals,
    Key,
    describe,
    describe_all,
    members,
)
from obsrt.runtime.capture.reads import Reads, Seen
from obsrt.runtime.graph.nodes import reachable


class StaleError(Exception):
    """Its text says what is no longer as it was."""


class _Guard(NamedTuple):
    """On one object. The members that it checks take the next places in the list of values."""

    place: int
    keys: list[Key]
    expected: list[Any]
    present: set[str] | None  # which of the code's names it has


class Guards:
    def __init__(self, roots: Sequence[Any], reads: Reads, chosen: dict[int, list[Key]]) -> None:
        """`chosen` has the keys to check of each object, by its id."""
        self.places: dict[int, int] = {}
        """Where `check` lists each object of the capture, by its id."""
        self._guards: list[_Guard] = []
        self._paths: list[tuple[int, Key]] = []
        self._same: list[tuple[int, int]] = []
        self._tensors: list[int] = []  # the places of distinct ones
        self._kept: list[Any] = []
        self._watched: list[weakref.ref[Any]] = []
        self._names = frozenset(reads.names)
        self._held: list[tuple[int, Any]] = []  # each after so many guards
        self._originals: list[Any] = []
        self._add(roots, reads, chosen)
        strays = [each for each in reads.held if isinstance(each, torch.Tensor)]
        for each in [*(x for x in reads.held if chosen.get(id(x))), *strays]:
            if id(each) not in self.places:
                self._held.append((len(self._guards), each))
                self._add([each], reads, chosen)

    def take_originals(self) -> list[Any]:
        """The capture's own object for each place, which it then lets go of."""
        originals, self._originals = self._originals, []
        return originals

    def check(self, roots: Sequence[Any]) -> list[Any]:
        """Today's object for each place."""
        if not all(each() is not None for each in self._watched):
            raise StaleError("an object that it used is gone")
        values, done = list(roots), 0
        for count, held in [*self._held, (len(self._guards), None)]:
            for place, keys, expected, present in self._guards[done:count]:
                table = members(values[place])
                found = [table.get(key, MISSING) for key in keys]
                now = describe_all(found)
                if now != expected:
                    first = next(i for i, each in enumerate(now) if each != expected[i])
                    raise StaleError(f"{self.path(len(values) + first)} changed")
                if present is not None and present != self._names.intersection(table):
                    raise StaleError(f"{self.path(place)} has other attributes")
                values += found
            values.append(held)
            done = count
        if len({id(values[each]) for each in self._tensors}) < len(self._tensors):
            raise StaleError("two of its tensors are now one")
        for first, second in self._same:
            if values[first] is not values[second]:
                raise StaleError(f"{self.path(second)} is another object")
        return values

    def path(self, place: int) -> str:
        """The names on the way, such as `model.drop.training`."""
        names = []
        while place >= 0:
            place, key = self._paths[place]
            if isinstance(key, str) and not key.startswith(("__", "_modules")):
                names.append(key.strip("."))
        return ".".join(reversed(names)) or "something that it reads"

    def _add(self, roots: Sequence[Any], reads: Reads, chosen: dict[int, list[Key]]) -> None:
        first, pending = len(self._paths), list(roots)
        self._paths += [(-1, each.__name__ if isinstance(each, type) else 0) for each in roots]
        for place, value in enumerate(pending, first):  # which grows
            seen, keys = reads.seen.get(id(value)), chosen.get(id(value), [])
            if seen is None:
                continue
            is_tensor = isinstance(value, torch.Tensor)
            if self.places.setdefault(id(value), place) != place:
                if keys or is_tensor:
                    self._same.append((self.places[id(value)], place))
                continue
            if is_tensor and not isinstance(value, FakeTensor):
                self._tensors.append(place)
            if type(seen.description) is int and place >= first + len(roots):
                self._pin(value)
            is_closed = is_tensor or isinstance(value, (*CONTAINERS, Globals, types.FunctionType))
            if keys or (not is_closed and (seen.members or hasattr(value, "__dict__"))):
                found = [seen.members.get(key, MISSING) for key in keys]
                expected = [
                    reads.seen[id(x)].description if id(x) in reads.seen else describe(x)
                    for x in found
                ]
                present = None if is_closed else set(self._names.intersection(seen.members))
                self._guards.append(_Guard(place, keys, expected, present))
                self._paths += [(place, _label(seen, key)) for key in keys]
                pending += found
        self._originals += pending

    def _pin(self, value: Any) -> None:
        """So that its id is not taken for another object's."""
        try:
            self._watched.append(weakref.ref(value))
        except TypeError:
            self._kept.append(value)


def _label(seen: Seen, key: Key) -> Key:
    """A dict's value goes by its key."""
    if isinstance(seen.value, dict) and isinstance(key, int):
        name = seen.members.get(key - seen.description[1])
        return name if isinstance(name, str) else key
    return key


def parts_of_modules(reads: Reads) -> set[int]:
    """The ids of modules, and of the containers and objects in them."""
    code = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor)

    def inside(key: int) -> Iterable[int]:
        seen = reads.seen[key]
        found = (seen.members.get(each) for each in seen.followed)
        return (id(x) for x in found if id(x) in reads.seen and not isinstance(x, code))

    modules = [key for key, seen in reads.seen.items() if isinstance(seen.value, torch.nn.Module)]
    return reachable(modules, inside)


def choose(reads: Reads, wanted: Collection[int], owned: Collection[int]) -> dict[int, list[Key]]:
    """The members that the code used, those of modules, and those on the way to a `wanted` id."""
    holders: dict[int, list[int]] = defaultdict(list)
    for key, seen in reads.seen.items():
        for each in seen.followed:
            holders[id(seen.members.get(each))].append(key)
    on_the_way = reachable([*wanted, *owned], holders.__getitem__)
    return {
        key: [
            each
            for each in sorted(seen.followed, key=lambda each: (isinstance(each, str), each))
            if each == GRAD
            or key in owned
            or reads.is_used(seen, each)
            or id(seen.members.get(each)) in on_the_way
        ]
        for key, seen in reads.seen.items()
    }
