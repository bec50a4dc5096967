"""Chooses an op's device, and finds the inputs that are not on it. Nothing here copies."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from obsrt.agent.placement.rules import Role, Rules

CPU = torch.device("cpu")


class Input(NamedTuple):
    name: str
    position: int
    item: int | None  # its place in a tensor list
    role: Role
    tensor: torch.Tensor

    @property
    def label(self) -> str:
        return self.name if self.item is None else f"{self.name}[{self.item}]"


class Move(NamedTuple):
    input: Input
    to: torch.device


@dataclass(frozen=True)
class Mismatch:
    op: str
    inputs: list[Input]
    moves: list[Move]
    device: torch.device
    reason: str  # why that device


def nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def inputs_of(rules: Rules, arguments: list[object]) -> Iterator[Input]:
    for position, (name, role, value) in enumerate(
        zip(rules.names, rules.roles, arguments, strict=True)
    ):
        if isinstance(value, torch.Tensor):
            yield Input(name, position, None, role, value)
        elif isinstance(value, list | tuple):
            for item, member in enumerate(value):
                if isinstance(member, torch.Tensor):
                    yield Input(name, position, item, role, member)


def find_mismatch(
    rules: Rules,
    arguments: list[object],
    *,
    allow_host_scalars: bool = True,
    device: torch.device | None = None,
) -> Mismatch | None:
    """`device` is the one that was requested, if any."""
    inputs = list(inputs_of(rules, arguments))
    if any(each.tensor.is_meta for each in inputs):
        return None
    found = [
        _check(rules.op, group, allow_host_scalars, device) for group in _groups(rules, inputs)
    ]
    wrong = [mismatch for mismatch in found if mismatch.moves]
    if not wrong:
        return None
    moves = [move for mismatch in wrong for move in mismatch.moves]
    return Mismatch(rules.op, inputs, moves, wrong[0].device, wrong[0].reason)


def _groups(rules: Rules, inputs: list[Input]) -> list[list[Input]]:
    """The sets of inputs that must agree: all of them, or one set for each item of a foreach."""
    if not rules.is_foreach:
        return [inputs]
    by_item: dict[int | None, list[Input]] = defaultdict(list)
    for each in inputs:
        by_item[each.item].append(each)
    shared = by_item.pop(None, [])
    return [group + shared for group in by_item.values()]


def _check(
    op: str, inputs: list[Input], allow_host_scalars: bool, requested: torch.device | None
) -> Mismatch:
    def bound(each: Input) -> bool:
        if each.role in (Role.ANYWHERE, Role.HOST_ONLY):
            return False
        if each.role is Role.WRITTEN or not each.tensor.is_cpu:
            return True
        return each.role is Role.PLACED and not (allow_host_scalars and each.tensor.dim() == 0)

    placed = list(filter(bound, inputs))
    if requested is None:
        device, reason = _choose(placed)
    else:
        device, reason = requested, "the op was placed there"
        # Something has to take the op there, even if it is only a scalar.
        placed = placed or [each for each in inputs if each.role is Role.PLACED][:1]
    moves = [Move(each, device) for each in placed if each.tensor.device != device]
    moves += [
        Move(each, CPU) for each in inputs if each.role is Role.HOST_ONLY and not each.tensor.is_cpu
    ]
    return Mismatch(op, inputs, moves, device, reason)


def _choose(inputs: list[Input]) -> tuple[torch.device, str]:
    for each in inputs:
        if each.role is Role.WRITTEN:
            return each.tensor.device, f"the op writes to '{each.label}', which is there"
    held: dict[torch.device, int] = defaultdict(int)
    for each in inputs:
        if not each.tensor.is_cpu:
            held[each.tensor.device] += nbytes(each.tensor)
    if len(held) > 1:
        return max(held, key=held.__getitem__), "it holds most of the input bytes"
    if held:
        return next(iter(held)), "an accelerator is preferred to the CPU"
    return CPU, "its inputs are there"
